name: sure
label: SuRe
_target_: cl_sweep.methods.sure.Sure
memory: ${memory}
default_grid: method.decay=null,0.98,0.995
relative_step_time: 1.4
