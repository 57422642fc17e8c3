# docs/configuration.md describes every key. The defaults that no group sets stand in cl_sweep/config/.
defaults:
  - _self_
  - stream: standard_cl
  - order: "1"
  - cue: kl
  - lambda: "2"
  - method: fixed
  - schedule: null
  - model: qwen3_0.6b
  - recipe: paper
  - adapter: null
  - launcher: auto
  - experiment: null

output_dir: outputs

stream:
  held_out: null
  epochs: null

data:
  mirror: ${oc.env:CL_SWEEP_DATA_MIRROR,null}
  cache_dir: ${oc.env:CL_SWEEP_CACHE,null}

# Filled by an experiment: each line is a grid, as it would be typed after --multirun.
sweep: []
