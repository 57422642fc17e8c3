# @package _global_
# For `tune`. Each method starts with two learning rates on held-out rows, and gets more until its winner lies inside.
# T5-small is the largest model whose full fine-tuning two cores can repeat so often.
defaults:
  - override /model: t5_small
  - override /recipe: small

study: newer_methods
model:
  precision: fp32
data:
  max_input_tokens: 24
  cut: right
train:
  epochs: 1
eval:
  matrix: ends
replay:
  epochs: 1
sweep:
  - order=all train.lr=1e-3,3e-3 method=none,mix,olora,treelora,sdlora,clora
  - order=all train.lr=1e-3,3e-3 method=inflora,gainlora method.samples=64
  - order=all train.lr=1e-3,3e-3 method=sdft method.input_characters=100
  - order=all train.lr=1e-4,3e-4 method=none,gate,osft adapter=full
