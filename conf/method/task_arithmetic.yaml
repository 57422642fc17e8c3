name: task_arithmetic
label: Task arithmetic
_target_: cl_sweep.methods.magmax.MagMax
rule: mean
strength: 1.0
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.5,1,2
