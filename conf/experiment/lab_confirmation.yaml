# @package _global_
# Is any configuration 2 points above uniform at no more replayed tokens? One candidate, one paired test of OP, fresh seeds.
# The candidate had the highest OP in the tuning (analysis/conf, lab_tuning). With 3 memory steps in a cycle, it replays
# 432 examples in this stream, and uniform 480. Both have the learning rate that did best for them there.
defaults:
  - override /stream: standard_cl
  - override /model: smollm2_135m
  - override /recipe: lab

study: lab_confirmation
model:
  precision: bf16
sweep:
  - seed=31,32 order=all train.lr=4e-3 method=uniform method.passes=4
  - seed=31,32 order=all train.lr=4e-3 method=recurrent_kif method.quantile=0.9 method.memory_steps=3 method.memory_weight=1
