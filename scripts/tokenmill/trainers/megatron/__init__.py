"""Megatron's flags, and the cache files that they make it ask for."""
