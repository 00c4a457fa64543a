"""The command line: this package parses arguments and prints, and does nothing else."""
