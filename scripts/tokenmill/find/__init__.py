"""`tokenmill find`: the documents that have a text or a value, and when training read them."""
