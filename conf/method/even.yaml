# A budget of passes, at even steps of the adapter's drift.
name: even
label: Even drift
# Passes in each task that has a memory. `match` takes them, task by task, from another method's run instead.
passes: 6
match: null
# What a step adds to the clock: its length (l2), or that over its learning rate (l2_over_lr).
drift: l2_over_lr
# Where the last rung lies: one rung short of the drift that the task is expected to reach (before_end), or on it (at_end).
last: before_end
memory: ${memory}
replay: ${replay}
schedule:
  _target_: cl_sweep.replay.EvenDrift
  drift: ${..drift}
  last: ${..last}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
