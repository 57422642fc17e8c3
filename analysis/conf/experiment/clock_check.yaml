# @package _global_
# Does the clock replay as often as the study's? The paper's step counts with the tiny model; its scores mean nothing.
defaults:
  - override /model: tiny

study: clock_check
data:
  max_input_tokens: 16
eval:
  split: dev
  limit: 2
  max_new_tokens: 16
  matrix: ends
sweep:
  - stream=standard_cl,long_seq,superni method=baseline,gate
  - stream=standard_cl method=fixed cue=kl lambda=4
  # Which of our choices do the counts and alpha depend on?
  - stream=standard_cl method=baseline train.warmup_steps=0
  - stream=standard_cl method=gate clock.scope=stream
  - stream=standard_cl method=gate train.lr=3e-3
