# A budget of passes, placed by a forecast of old-task loss that is learned online.
name: forecast
label: Forecast
# Passes in each task that has a memory. `match` takes them, task by task, from another method's run instead.
passes: 6
match: null
# What is forecast to time a pass: the loss that it would win back (recovery), or that is about to be lost (forgetting).
predicts: forgetting
inputs: [l2, kl, perf, loss_change, loss_rise, entropy, since_replay, steps_left]
shrinkage: 4
# How far a pass may move from the uniform timetable, in gaps between passes.
earlier: 1
later: 1
memory: ${memory}
replay: ${replay}
# Always held out: a pass drives the loss on the memory to zero, whatever it does for the task.
probe:
  interval: ${probe.interval}
  count: ${probe.count}
  kl_count: ${probe.kl_count}
  source: heldout
  std_floor: ${probe.std_floor}
  clip: ${probe.clip}
schedule:
  _target_: cl_sweep.replay.Forecast
  predicts: ${..predicts}
  inputs: ${..inputs}
  shrinkage: ${..shrinkage}
  earlier: ${..earlier}
  later: ${..later}
  interval: ${..probe.interval}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.shrinkage=1,4,16
