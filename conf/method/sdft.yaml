name: sdft
label: SDFT
_target_: cl_sweep.methods.sdft.Sdft
default_grid: method.decay=0.95,0.99,0.998
relative_step_time: 2.0
