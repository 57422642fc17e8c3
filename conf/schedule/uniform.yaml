# A timing control: passes at even distances.
name: uniform
label: Uniform
_target_: cl_sweep.replay.UniformSteps
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: 6
match: null
