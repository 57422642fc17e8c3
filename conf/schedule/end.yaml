# A timing control: all passes after the task's last step.
name: end
label: At the end
_target_: cl_sweep.replay.LastStep
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: 6
match: null
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
