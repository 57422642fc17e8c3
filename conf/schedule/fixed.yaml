# One cue pushes the clock, with a fixed weight.
name: fixed
_target_: cl_sweep.replay.FixedCue
memory: ${memory}
replay: ${replay}
clock: ${clock}
probe: ${probe}
cue: ${cue}
weight: ${lambda}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 lambda=1,2,4
