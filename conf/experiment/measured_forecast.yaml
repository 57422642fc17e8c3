# @package _global_
# Does a forecast time replay better than a uniform timetable? More runs of the measured study, in its folder.
defaults:
  - measured
  - _self_

sweep:
  - seed=42,1,2 order=all method=baseline
  - seed=42,1,2 order=all method=forecast,uniform,end method.match=baseline
