"""All that knows Snakemake: what the rules import, its logger, and its private names."""
