name: moelora
label: MoELoRA
_target_: cl_sweep.methods.moelora.MoeLora
default_grid: method.experts=2,4,8
relative_step_time: 1.1
