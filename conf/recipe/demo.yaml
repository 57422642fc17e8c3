# @package _global_
# Sized for stream=demo with SmolLM2-135M on two cores.
defaults:
  - paper
  - _self_

recipe: demo
train:
  limit: 320
  epochs: 1
  lr: 2.0e-3
  warmup_steps: 5
eval:
  limit: 100
memory:
  fraction: 0.05
replay:
  lr_scale: 0.5
clock:
  calibration_steps: 4
probe:
  interval: 4
