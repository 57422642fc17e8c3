# Elastic weight consolidation, with a diagonal Fisher over the adapter from `samples` examples of each task.
name: ewc
label: EWC
strength: 1000
samples: 128
penalty:
  _target_: cl_sweep.replay.EwcPenalty
  strength: ${method.strength}
  samples: ${method.samples}
