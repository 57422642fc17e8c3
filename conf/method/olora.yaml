name: olora
label: O-LoRA
_target_: cl_sweep.methods.olora.OLora
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.05,0.5,5
