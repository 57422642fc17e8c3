name: per_task
label: Per-task LoRA
_target_: cl_sweep.methods.per_task.PerTask
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
