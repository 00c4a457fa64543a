"""Read what the steps have stored: the documents in their shards, and the training set."""
