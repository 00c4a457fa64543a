"""Find the documents to drop: by thresholds, as duplicates, or as copies of evaluations."""
