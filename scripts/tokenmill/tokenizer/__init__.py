"""Read tokenizer files, and turn text into ids with a reference tokenizer or a fast engine."""
