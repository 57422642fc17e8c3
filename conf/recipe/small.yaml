# @package _global_
# Real data on a laptop.
defaults:
  - paper
  - _self_

recipe: small
data:
  max_input_tokens: 32
train:
  limit: 200
  epochs: 2
  lr: 2.0e-3
  warmup_steps: 5
eval:
  split: dev
  limit: 100
  max_new_tokens: 32
memory:
  fraction: 0.05
replay:
  lr_scale: 0.5
clock:
  calibration_steps: 4
probe:
  interval: 4
