name: clora
label: CLoRA
_target_: cl_sweep.methods.clora.CLora
default_grid: method.strength=0.1,1,10
