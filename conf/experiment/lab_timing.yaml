# @package _global_
# Does it matter when the passes come? Each clock against a uniform timetable with its passes. docs/results.md has the plan.
defaults:
  - override /stream: standard_cl
  - override /model: smollm2_135m
  - override /recipe: lab

study: lab_timing
model:
  precision: bf16
probe:
  source: memory
sweep:
  - seed=11,12,13,14 order=all method=none,baseline,fixed,gate method.compares=s
  - seed=11,12,13,14 order=all method=fixed cue=perf probe.source=heldout
  - seed=11,12,13,14 order=all method=uniform method.match=baseline,fixed,gate method.compares=s
  - seed=11,12,13,14 order=all method=uniform method.match=fixed cue=perf probe.source=heldout
  - seed=11,12,13,14 order=all method=even method.match=baseline
