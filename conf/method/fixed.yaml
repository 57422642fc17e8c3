# Plain training under schedule=fixed.
defaults:
  - /schedule/fixed@_here_
