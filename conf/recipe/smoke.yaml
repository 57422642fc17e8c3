# @package _global_
# Seconds with model=tiny, on any stream. It replays and probes, but its scores mean nothing.
defaults:
  - paper
  - _self_

recipe: smoke
data:
  max_input_tokens: 24
train:
  limit: 16
  epochs: 2
  batch_size: 4
  lr: 5.0e-3
  warmup_steps: 1
eval:
  split: dev
  limit: 4
  max_new_tokens: 32
memory:
  fraction: 0.0625
replay:
  epochs: 1
clock:
  calibration_steps: 2
probe:
  interval: 2
