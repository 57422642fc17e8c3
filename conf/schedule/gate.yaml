# Both cues push the clock; their mixture and their weights are learned online.
name: gate
label: Combined gate
_target_: cl_sweep.replay.Gate
memory: ${memory}
replay: ${replay}
clock: ${clock}
probe: ${probe}
weight: ${lambda}
default_grid: lambda=1,2,4
