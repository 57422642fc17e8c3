name: agem
label: A-GEM
_target_: cl_sweep.methods.agem.AGem
memory: ${memory}
relative_step_time: 2.3
