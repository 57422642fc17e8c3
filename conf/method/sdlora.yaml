name: sdlora
label: SD-LoRA
_target_: cl_sweep.methods.sdlora.SdLora
default_grid: method.magnitude=1,2,4
