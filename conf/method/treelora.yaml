name: treelora
label: TreeLoRA
_target_: cl_sweep.methods.treelora.TreeLora
default_grid: method.strength=0.1,0.5,2.5
