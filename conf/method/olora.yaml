name: olora
label: O-LoRA
_target_: cl_sweep.methods.olora.OLora
default_grid: method.strength=0.05,0.5,5
