"""The table of steps: their records, their costs, and whether each is stale or can be reused."""
