"""The last stage: gather a run's data into a bundle, and copy that to each node's own disk."""
