name: tasl
label: TaSL
_target_: cl_sweep.methods.tasl.Tasl
default_grid: method.quantile=0.6,0.8,0.9
