# Plain training under schedule=uniform.
defaults:
  - /schedule/uniform@_here_
