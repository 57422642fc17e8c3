# A sweep goes to SLURM if a cluster answers; a single run stays here.
kind: auto
wait: false
# Whether dry_run=true times the model. Without that, it only lists the runs.
estimate: true
# How many runs share a GPU, here or in one SLURM job.
runs_per_gpu: 1
# On one machine: the GPUs to put a worker on (null: all that are visible).
devices: null
# Without a GPU: how many runs at once. They share out the cores.
workers: 1
# On SLURM:
partition: null
account: null
# A count, or a type and a count, as in h100:1.
gpus: 1
cpus: 4
memory_gb: 32
minutes: 240
setup: []
sbatch: {}
parallel: 32
array_limit: null
warning_seconds: 120
max_requeues: null
