# Plain training under schedule=forecast.
defaults:
  - /schedule/forecast@_here_
