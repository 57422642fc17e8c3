name: recurrent_kif
label: Recurrent-KIF
_target_: cl_sweep.methods.recurrent_kif.RecurrentKif
memory: ${memory}
default_grid: method.quantile=0.6,0.8,0.9
relative_step_time: 1.7
