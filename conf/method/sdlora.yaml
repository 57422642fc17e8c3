name: sdlora
label: SD-LoRA
_target_: cl_sweep.methods.sdlora.SdLora
default_grid: method.magnitude=0.4,0.8,1.6
