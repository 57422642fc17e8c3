# Experience replay: `share` of every batch comes from the memory.
name: mix
label: Mixed replay
share: 0.2
memory: ${memory}
batches:
  _target_: cl_sweep.replay.MixedBatches
  share: ${method.share}
