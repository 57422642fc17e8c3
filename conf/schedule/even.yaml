# The replay passes of method/even.yaml, for any method. Its keys are `schedule.` keys here.
defaults:
  - /method/even@_here_
