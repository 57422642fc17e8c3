# @package _global_
# O-LoRA's protocol as its authors ran it, for model=t5_large.
defaults:
  - paper
  - _self_

recipe: olora
lora:
  dropout: 0.1
data:
  template: olora
  cut: prompt
  max_input_tokens: 512
train:
  limit: null
  epochs: 1
  batch_size: 64
  lr: 1.0e-3
  lr_schedule: deepspeed
  warmup_steps: 0
  backbone_dropout: true
  loss_shards: 8
  shuffle: torch
eval:
  max_new_tokens: 50
  fit_answers: false
  normalize: punctuation
clock:
  calibration_steps: 2
probe:
  interval: 2
