"""A bundle is the one folder that a node needs for training. This package reads it."""
