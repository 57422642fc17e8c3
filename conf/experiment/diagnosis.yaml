# @package _global_
# The λ grid: both cues at three weights on all eight orders, and the baseline.
sweep:
  - stream=standard_cl,long_seq,superni order=all method=baseline
  - stream=standard_cl,long_seq,superni order=all method=fixed cue=kl,perf lambda=1,2,4
