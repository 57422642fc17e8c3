# @package _global_
# Table 1: three methods on all eight orders.
sweep:
  - stream=standard_cl,long_seq,superni order=all method=baseline,fixed,gate
