"""Turn a source's settings into a list of files: local folders, URLs, the hub and presets."""
