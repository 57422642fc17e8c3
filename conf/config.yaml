# Every key is described in docs/configuration.md.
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
  - launcher: auto
  - experiment: null

seed: 42
output_dir: outputs
study: default
dry_run: false
# Free-form, for W&B and the results. They are no part of a run's identity.
tags: []

train:
  lr_schedule: linear
  beta2: 0.999

stream:
  # Tasks that are evaluated before the stream and after each task, and never trained on.
  held_out: null
  # Epochs by task, in place of the recipe's. A train.epochs that you type sets them aside.
  epochs: null

model:
  quantization: null

# A number puts the adapter on the last so many layers. Those below are then computed once for a study.
lora:
  layers: null

eval:
  # A task with longer answers than max_new_tokens gets room for them. A max_new_tokens that you type turns it off.
  fit_answers: false
  references: best
  # Here and in `data`, null is the stream's own.
  normalize: null

data:
  template: null
  cut: null
  mirror: ${oc.env:CL_SWEEP_DATA_MIRROR,null}
  cache_dir: ${oc.env:CL_SWEEP_CACHE,null}

# null keeps what the method itself would. Or: balanced, reservoir, highest_loss.
memory:
  rule: null

# A number below 1 evaluates a moving average of the weights.
ema:
  decay: null

# How the numbers are computed. These keys are no part of a run's identity.
compute:
  device: auto
  path: auto
  threads: null
  micro_batch_size: null
  score_tokens: null
  reuse_first_task: true
  cuda_graphs: true
  deterministic: true
  gradient_checkpointing: false
  frozen_cache_gb: 20

checkpoint:
  seconds: 300
  keep_adapters: false

wandb:
  mode: disabled
  project: cl_sweep
  entity: null

# Filled by an experiment: each line is a grid, as it would be typed after --multirun.
sweep: []
