# A timing control: all passes after the task's last step.
name: end
label: At the end
_target_: cl_sweep.replay.LastStep
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: 6
match: null
