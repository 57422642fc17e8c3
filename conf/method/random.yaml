# Plain training under schedule=random.
defaults:
  - /schedule/random@_here_
