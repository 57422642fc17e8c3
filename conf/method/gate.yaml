# Plain training under schedule=gate.
defaults:
  - /schedule/gate@_here_
