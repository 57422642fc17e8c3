name: migu
label: MIGU
_target_: cl_sweep.methods.migu.Migu
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.4,0.7,0.9
