name: ssr
label: SSR
_target_: cl_sweep.methods.ssr.Ssr
memory: ${memory}
relative_step_time: 1.7
