name: ewc
label: EWC
_target_: cl_sweep.methods.ewc.Ewc
default_grid: method.strength=null,1e3,1e5,1e7
