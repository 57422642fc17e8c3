# FOREVER (Feng et al., arXiv 2601.03938): the baseline's clock on its own ladder, a closing replay, and a penalty.
name: forever
label: FOREVER
_target_: cl_sweep.methods.forever.Forever
clock: ${method.schedule.clock}
days: [1, 2, 4, 7, 15, 30, 60, 90, 120]
# After each pass, the authors start a new AdamW and learning-rate schedule, with so many steps of warm-up. null does not.
restart_warmup: 10
memory: ${memory}
replay:
  epochs: ${replay.epochs}
  lr_scale: ${replay.lr_scale}
  closing: true
  restart_warmup: ${method.restart_warmup}
schedule:
  _target_: cl_sweep.replay.DriftClock
  clock:
    scope: ${clock.scope}
    calibration_steps: ${clock.calibration_steps}
    ladder: ${method.days}
    speed: ${clock.speed}
default_grid: method.strength=1e-4,1e-3,1e-2
