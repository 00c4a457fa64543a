"""What `exec` decides about one launch: whether it may resume, and which caches it needs."""
