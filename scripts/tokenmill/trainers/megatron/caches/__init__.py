"""Megatron's index caches: their names, and the arrays in them."""
