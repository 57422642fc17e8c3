# @package _global_
# Learn, forget, and be rescued by replay, in a few minutes on a CPU.
study: demo
sweep:
  - stream=demo model=smollm2_135m recipe=demo method=none,baseline,gate
