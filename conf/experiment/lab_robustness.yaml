# @package _global_
# The baseline against a uniform timetable, where lab_timing's result may fail: tasks three times as long, and all layers.
defaults:
  - lab_timing
  - _self_

study: lab_robustness
sweep:
  - seed=11,12 order=all method=baseline,uniform method.match=baseline train.epochs=6
  - seed=11,12 order=all method=baseline,uniform method.match=baseline lora.layers=null
