# @package _global_
# The paper's recipe, scaled until all eight orders fit on a CPU. Chosen for SmolLM2-135M; docs/results.md has its limits.
defaults:
  - small
  - _self_

recipe: scaled
data:
  max_input_tokens: 64
train:
  limit: 400
  epochs: 1
eval:
  limit: 200
  matrix: ends
memory:
  fraction: 0.02
probe:
  interval: 2
