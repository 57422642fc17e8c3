# Plain training under schedule=end.
defaults:
  - /schedule/end@_here_
