"""Measure each document once, so that filters and near-deduplication can work without its text."""
