# @package _global_
# Many short runs on a laptop. Chosen for SmolLM2-135M on standard_cl; docs/results.md has its limits.
defaults:
  - small
  - _self_

recipe: lab
lora:
  layers: 6
data:
  # A review's title says most about its rating.
  cut: right
  # 300 rows to evaluate with eval.split=holdout, and 64 for held-out probes.
  holdout: 364
eval:
  limit: 300
  matrix: ends
