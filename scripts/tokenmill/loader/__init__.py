"""Serve a bundle to a training loop. It needs only numpy, msgspec and xxhash."""
