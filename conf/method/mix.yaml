name: mix
label: Mixed replay
_target_: cl_sweep.methods.mix.Mix
memory: ${memory}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
relative_step_time: 1.4
