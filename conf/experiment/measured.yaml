# @package _global_
# Table 1, the λ grid and timing controls, at a size that a CPU can run.
defaults:
  - override /stream: standard_cl
  - override /model: smollm2_135m
  - override /recipe: small

study: measured
model:
  precision: bf16
data:
  holdout: 64
eval:
  matrix: ends
sweep:
  - order=all method=baseline,gate,none
  - order=all method=fixed cue=kl,perf lambda=2,4
  - order=all method=uniform,end method.match=gate
