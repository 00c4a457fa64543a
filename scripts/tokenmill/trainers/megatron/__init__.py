"""Megatron: its flags, the cache files that they make it ask for, and how to build those."""
