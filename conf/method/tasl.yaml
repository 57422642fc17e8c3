name: tasl
label: TaSL
_target_: cl_sweep.methods.tasl.Tasl
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.quantile=0.6,0.8,0.9
