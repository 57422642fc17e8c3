name: inclora
label: IncLoRA
_target_: cl_sweep.methods.inclora.IncLora
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
