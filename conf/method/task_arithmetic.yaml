name: task_arithmetic
label: Task arithmetic
_target_: cl_sweep.methods.magmax.MagMax
rule: mean
strength: 1.0
default_grid: method.strength=0.5,1,2
