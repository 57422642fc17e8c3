name: gainlora
label: GainLoRA
_target_: cl_sweep.methods.gainlora.GainLora
default_grid: method.threshold=0.95,0.995,0.9995
