"""What every other package needs: errors, files, locks, the web, SLURM, progress and units."""
