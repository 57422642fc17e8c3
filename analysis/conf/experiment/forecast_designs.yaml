# @package _global_
# Three designs of method=forecast, on another seed than the measured study's and on rows held out of train.
# The one with the highest mean OP is the one to compare with uniform on the scored split.
defaults:
  - measured
  - _self_

study: forecast_designs
seed: 7
stream:
  orders:
    - [dbpedia, yahoo, agnews]
    - [agnews, amazon, dbpedia]
    - [amazon, agnews, yahoo]
data:
  holdout: 164
eval:
  split: holdout
sweep:
  - order=all method=forecast method.passes=4 method.predicts=recovery method.earlier=1
  - order=all method=forecast method.passes=4 method.predicts=forgetting method.earlier=1
  - order=all method=forecast method.passes=4 method.predicts=recovery method.earlier=0
