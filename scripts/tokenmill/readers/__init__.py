"""Read corpus files of every format, and give back their documents in blocks."""
