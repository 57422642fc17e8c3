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
  fit_answers: false
  matrix: ends
probe:
  source: memory
sweep:
  - stream=standard_cl,long_seq,superni method=baseline,gate method.compares=s
  - stream=standard_cl method=fixed cue=kl lambda=4
  # Which of our choices do the counts and alpha depend on?
  - stream=standard_cl method=baseline train.warmup_steps=0
  - stream=standard_cl method=gate method.compares=s clock.scope=stream
  - stream=standard_cl method=gate method.compares=s train.lr=3e-3
