"""The algorithms that fill Megatron's index arrays, with the same results as its own."""
