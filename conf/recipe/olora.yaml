# @package _global_
# O-LoRA's protocol, for model=t5_large. docs/protocol.md lists the departures.
defaults:
  - paper
  - _self_

recipe: olora
lora:
  dropout: 0.1
data:
  template: olora
  cut: right
train:
  limit: null
  epochs: 1
  batch_size: 64
  lr: 1.0e-3
  lr_schedule: constant
  warmup_steps: 0
eval:
  max_new_tokens: 50
  fit_answers: false
  normalize: punctuation
clock:
  calibration_steps: 2
probe:
  interval: 2
