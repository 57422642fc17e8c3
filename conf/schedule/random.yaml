# A timing control: passes at seeded random steps.
name: random
label: Random
_target_: cl_sweep.replay.RandomSteps
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: 6
match: null
