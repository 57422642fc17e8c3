name: derpp
label: DER++
_target_: cl_sweep.methods.derpp.DerPlusPlus
memory: ${memory}
default_grid: method.strength=0.03,0.3,3
relative_step_time: 3.8
