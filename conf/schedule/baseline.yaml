# The clock runs on the adapter's displacement alone.
name: baseline
label: Replay baseline
_target_: cl_sweep.replay.DriftClock
memory: ${memory}
replay: ${replay}
clock: ${clock}
