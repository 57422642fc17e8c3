# One cue pushes the clock, with a fixed weight.
name: fixed
_target_: cl_sweep.replay.FixedCue
memory: ${memory}
replay: ${replay}
clock: ${clock}
probe: ${probe}
cue: ${cue}
weight: ${lambda}
default_grid: lambda=1,2,4
