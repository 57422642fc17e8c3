# Experience replay: `share` of every batch comes from the memory.
name: mix
label: Mixed replay
share: 0.2
memory: ${memory}
batches:
  _target_: cl_sweep.replay.MixedBatches
  share: ${method.share}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
relative_step_time: 1.4
