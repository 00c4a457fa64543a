"""The stage that builds each trainer's index caches, so that no GPU waits for them."""
