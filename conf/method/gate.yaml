# Both cues push the clock; their mixture and their weights are learned online.
name: gate
label: Combined gate
target: weights
lr: 0.05
# A number from 0 to 1 holds alpha there, and only the lambdas learn.
alpha: null
# Alpha learns whether z_kl > z_perf. With s, it compares the scores before they are clipped, and skips ties.
compares: z
memory: ${memory}
replay: ${replay}
probe: ${probe}
schedule:
  _target_: cl_sweep.replay.DriftClock
  clock: ${clock}
  probe: ${probe}
  mixer:
    _target_: cl_sweep.replay.Gate
    weight: ${lambda}
    target: ${...target}
    lr: ${...lr}
    alpha: ${...alpha}
    compares: ${...compares}
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3 lambda=1,2,4
