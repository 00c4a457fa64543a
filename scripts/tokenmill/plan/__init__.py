"""Decide what a run will do, and freeze that for its jobs: its files, shards, phases and paths."""
