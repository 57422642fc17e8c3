name: lwf
label: LwF
_target_: cl_sweep.methods.lwf.Lwf
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.2,0.5,0.8
relative_step_time: 1.4
