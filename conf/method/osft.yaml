name: osft
label: OSFT
_target_: cl_sweep.methods.osft.Osft
adapter: full
default_grid: method.frozen=0.75,0.85,0.95
relative_step_time: 1.6
