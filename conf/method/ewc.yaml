# Elastic weight consolidation, with a diagonal Fisher over the adapter from `samples` examples of each task.
name: ewc
label: EWC
# null follows the scale of the run. A number is the paper's λ.
strength: null
samples: 128
penalty:
  _target_: cl_sweep.replay.EwcPenalty
  strength: ${method.strength}
  samples: ${method.samples}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 method.strength=null,1e3,1e5,1e7
