# @package _global_
# The runs whose logs O-LoRA's authors published. docs/results.md has their scores.
defaults:
  - override /stream: olora
  - override /model: t5_large
  - override /recipe: olora

study: reproduce_olora
sweep:
  - method=olora stream.epochs.mnli=2
  - method=inclora,none
