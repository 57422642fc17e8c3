# @package _global_
# All weights train. The recipes' learning rates are for LoRA, and would wreck the model.
adapter: full
train:
  lr: 1.0e-4
