name: derpp
label: DER++
_target_: cl_sweep.methods.derpp.DerPlusPlus
memory: ${memory}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.03,0.3,3
relative_step_time: 3.8
