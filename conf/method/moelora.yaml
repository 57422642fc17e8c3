name: moelora
label: MoELoRA
_target_: cl_sweep.methods.moelora.MoeLora
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.experts=2,4,8
relative_step_time: 1.1
