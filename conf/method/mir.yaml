name: mir
label: MIR
_target_: cl_sweep.methods.mir.Mir
memory: ${memory}
relative_step_time: 9.1
