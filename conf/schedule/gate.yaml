# Both cues push the clock; their mixture and their weights are learned online.
name: gate
label: Combined gate
_target_: cl_sweep.replay.Gate
memory: ${memory}
replay: ${replay}
clock: ${clock}
probe: ${probe}
weight: ${lambda}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 lambda=1,2,4
