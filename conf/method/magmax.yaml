name: magmax
label: MagMax
_target_: cl_sweep.methods.magmax.MagMax
default_grid: method.strength=0.25,0.5,1
