name: osft
label: OSFT
_target_: cl_sweep.methods.osft.Osft
adapter: full
default_grid: method.frozen=0.25,0.5,0.75
