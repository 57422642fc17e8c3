name: magmax
label: MagMax
_target_: cl_sweep.methods.magmax.MagMax
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.25,0.5,1
