name: per_task
label: Per-task LoRA
_target_: cl_sweep.methods.per_task.PerTask
