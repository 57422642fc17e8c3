name: lwf
label: LwF
_target_: cl_sweep.methods.lwf.Lwf
default_grid: method.strength=0.2,0.5,0.8
relative_step_time: 1.4
