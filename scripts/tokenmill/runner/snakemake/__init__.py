"""All that knows Snakemake: what the rules import, its logger, and its private names.

The head is the Snakemake process that the user starts. Each SLURM job parses the Snakefile twice
more, so in a job these modules only read the plan that the head froze.
"""
