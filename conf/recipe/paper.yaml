# @package _global_
# The study's protocol. docs/protocol.md and docs/methods.md say which values the study gives and which are ours.
recipe: paper
lora:
  r: 8
  alpha: 32
  dropout: 0.05
  targets: [q_proj, v_proj]
data:
  max_input_tokens: 448
  holdout: 0
train:
  limit: 1000
  epochs: 10
  batch_size: 8
  lr: 3.0e-4
  warmup_steps: 50
  weight_decay: 0.0
  clip: 1.0
eval:
  split: test
  limit: null
  max_new_tokens: 128
  fit_answers: true
  matrix: full
memory:
  fraction: 0.02
replay:
  epochs: 2
  lr_scale: 1.0
  closing: false
clock:
  scope: task
  calibration_steps: 24
  ladder: doubling
  speed: 1.0
probe:
  interval: 8
  count: 8
  kl_count: 6
  source: train
  std_floor: 1.0e-3
  clip: 3.0
