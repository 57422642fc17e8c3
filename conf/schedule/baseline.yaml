# The clock runs on the adapter's displacement alone.
name: baseline
label: Replay baseline
_target_: cl_sweep.replay.DriftClock
memory: ${memory}
replay: ${replay}
clock: ${clock}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
