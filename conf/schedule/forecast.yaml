# A budget of passes, placed by a forecast of old-task loss that is learned online.
name: forecast
label: Forecast
_target_: cl_sweep.replay.Forecast
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: 6
match: null
interval: ${.probe.interval}
# Always held out: a pass drives the loss on the memory to zero, whatever it does for the task.
probe:
  interval: ${probe.interval}
  count: ${probe.count}
  kl_count: ${probe.kl_count}
  source: heldout
  std_floor: ${probe.std_floor}
  clip: ${probe.clip}
default_grid: method.shrinkage=1,4,16
