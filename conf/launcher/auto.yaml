# A sweep goes to SLURM if a cluster answers; a single run stays here. docs/sweeps.md has the other keys.
kind: auto
