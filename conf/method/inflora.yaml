name: inflora
label: InfLoRA
_target_: cl_sweep.methods.inflora.InfLora
default_grid: method.threshold=0.95,0.995,0.9995
