"""Read a Megatron command: its flags, release, counts and checkpoints, and what they would do."""
