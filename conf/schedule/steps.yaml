# A timing control: the clock's ladder, counted in optimiser steps, and scaled to fit a given number of passes.
name: steps
label: Step ladder
_target_: cl_sweep.replay.StepLadder
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: null
match: null
day: ${clock.calibration_steps}
ladder: ${clock.ladder}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
