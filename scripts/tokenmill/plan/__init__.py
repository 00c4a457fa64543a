"""Decide what a run will do, and tell what it has done: its shards, steps, paths and records."""
