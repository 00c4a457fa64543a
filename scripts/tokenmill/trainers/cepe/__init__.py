"""CEPE, which trains an encoder for long contexts on windows of tokens."""
