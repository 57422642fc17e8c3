name: inclora
label: IncLoRA
_target_: cl_sweep.methods.inclora.IncLora
