name: aim_merging
label: AIMMerging
_target_: cl_sweep.methods.aim_merging.AimMerging
memory: ${memory}
relative_step_time: 2.2
