name: nlora
label: N-LoRA
_target_: cl_sweep.methods.nlora.NLora
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=0.1,0.4,1.8
