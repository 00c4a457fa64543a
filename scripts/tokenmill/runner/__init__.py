"""All that knows Snakemake: what the rules import, the head of a run, and the entry to its jobs.

The head is the Snakemake process that the user starts. Each SLURM job parses the Snakefile twice
more, so in a job these modules only read the plan that the head froze.
"""
