"""The check: verify every shard, and see that each source's records are all accounted for."""
