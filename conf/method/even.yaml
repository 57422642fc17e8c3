# Plain training under schedule=even.
defaults:
  - /schedule/even@_here_
