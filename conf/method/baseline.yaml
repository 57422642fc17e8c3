# Plain training under schedule=baseline.
defaults:
  - /schedule/baseline@_here_
