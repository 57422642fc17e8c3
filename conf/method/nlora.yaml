name: nlora
label: N-LoRA
_target_: cl_sweep.methods.nlora.NLora
default_grid: method.strength=0.1,0.4,1.8
