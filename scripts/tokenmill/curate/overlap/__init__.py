"""Find the documents that share words or tokens with evaluation files."""
