name: clora
label: CLoRA
_target_: cl_sweep.methods.clora.CLora
default_grid: method.k=128,256,512
