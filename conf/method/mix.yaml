name: mix
label: Mixed replay
_target_: cl_sweep.methods.mix.Mix
memory: ${memory}
relative_step_time: 1.4
