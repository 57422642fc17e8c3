# @package _global_
# On rows held out of train, and with seeds of its own: does recipe=lab meet its aims, and which design of method=even is best?
# The design with the highest mean OP is the one that lab_timing tests.
defaults:
  - override /model: smollm2_135m
  - override /recipe: lab

study: lab_holdout
model:
  precision: bf16
eval:
  split: holdout
sweep:
  - seed=7 order=all method=none
  - seed=7,8 order=all method=baseline,uniform method.passes=4
  - seed=7 order=all method=even method.passes=4 method.drift=l2 method.last=before_end,at_end
  - seed=7 order=all method=even method.passes=4 method.drift=l2_over_lr method.last=before_end
