name: ewc
label: EWC
_target_: cl_sweep.methods.ewc.Ewc
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=null,1e3,1e5,1e7
