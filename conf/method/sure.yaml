name: sure
label: SuRe
_target_: cl_sweep.methods.sure.Sure
memory: ${memory}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.decay=null,0.98,0.995
relative_step_time: 1.4
