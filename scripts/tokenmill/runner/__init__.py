"""Run the workflow: Snakemake's side of it, the jobs that it starts, and their progress."""
