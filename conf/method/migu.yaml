name: migu
label: MIGU
_target_: cl_sweep.methods.migu.Migu
default_grid: method.strength=0.4,0.7,0.9
