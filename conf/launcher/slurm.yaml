defaults:
  - auto
  - _self_

kind: slurm
