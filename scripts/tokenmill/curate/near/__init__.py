"""Find near-duplicates by MinHash: among the documents, and of what a continued bundle has used."""
