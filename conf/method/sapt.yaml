name: sapt
label: SAPT
_target_: cl_sweep.methods.sapt.Sapt
memory: ${memory}
default_grid: method.strength=0.01,0.1,1
relative_step_time: 1.6
