kind: slurm
