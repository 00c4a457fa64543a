"""Start and run jobs: what the head prepares for them, their entry point, and their workers."""
