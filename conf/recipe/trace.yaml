# @package _global_
# TRACE's protocol for LoRA. docs/protocol.md lists the departures.
defaults:
  - paper
  - _self_

recipe: trace
lora:
  dropout: 0.1
data:
  max_input_tokens: 1024
train:
  limit: null
  batch_size: 32
  lr: 1.0e-4
  lr_schedule: constant
  warmup_steps: 0
  beta2: 0.95
eval:
  max_new_tokens: 512
  fit_answers: false
memory:
  fraction: 0.1
