# Plain training under schedule=steps.
defaults:
  - /schedule/steps@_here_
