"""All that the rules import.

Every SLURM job parses the Snakefile twice, so there these modules only read the frozen plan.
"""
