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
