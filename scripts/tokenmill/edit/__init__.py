"""What is done to a record between the reader and the tokenizer: edits, and a chat's template."""
