# @package _global_
# Sized for stream=demo with SmolLM2-135M on two cores.
defaults:
  - paper
  - _self_

recipe: demo
lora:
  layers: 0.2
train:
  limit: 160
  epochs: 2
  lr: 2.0e-3
  warmup_steps: 5
eval:
  limit: 50
memory:
  fraction: 0.1
replay:
  lr_scale: 0.5
  # A doubling clock may make its last pass in mid-task, and the score would then be a matter of luck.
  closing: true
clock:
  calibration_steps: 4
probe:
  interval: 4
