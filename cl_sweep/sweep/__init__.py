"""Planning a grid of runs, launching it here or on SLURM, and reporting where it stands."""
