name: sapt
label: SAPT
_target_: cl_sweep.methods.sapt.Sapt
memory: ${memory}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.01,0.1,1
relative_step_time: 1.6
