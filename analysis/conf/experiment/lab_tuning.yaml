# @package _global_
# The tuning behind lab_baselines: three values of one key for every method, on rows held out of train.
# The key is the method's strength or the like, and the learning rate where it has none. The highest OP wins.
# To be affordable, it leaves out amazon, which is barely learned, and evaluates half as many rows.
defaults:
  - override /model: smollm2_135m
  - override /recipe: lab

study: lab_tuning
seed: 7
model:
  precision: bf16
stream:
  orders:
    - [dbpedia, yahoo, agnews]
eval:
  split: holdout
  limit: 150
sweep:
  - method=none,joint,per_task,inclora,moelora,agem,mix,mir,ssr,aim_merging method.projects=gradient method.memory_weight=1 train.lr=1e-3,2e-3,4e-3
  - method=uniform method.passes=4 train.lr=1e-3,2e-3,4e-3
  - method=ewc method.strength=10,100,1000
  - method=olora method.strength=0.05,0.5,5
  - method=nlora method.product=paper method.strength=1e-5,1e-4,1e-3
  - method=lwf method.strength=0.05,0.2,0.5
  - method=migu method.rule=paper method.strength=0.4,0.7,0.9
  - method=derpp method.strength=0.03,0.3,3
  - method=sapt method.strength=0.1,1,10
  - method=forever method.restart_warmup=null method.strength=1e-4,1e-3,1e-2
  - method=magmax method.strength=0.25,0.5,1
  - method=task_arithmetic method.strength=0.5,1,2
  - method=tasl,recurrent_kif method.skipped_steps=50 method.memory_weight=1 method.quantile=0.6,0.8,0.9
  - method=sure method.decay=0.9,0.95,0.98
  # The best method without a memory with replay added, and the best of all with a moving average.
  - method=lwf method.strength=0.05,0.2,0.5 schedule=uniform schedule.passes=4
  - method=recurrent_kif method.quantile=0.9 method.memory_weight=1 ema.decay=0.8,0.9,0.95
  # Beyond the equal budget: candidates for lab_confirmation, which must replay no more than uniform.
  - method=mix train.lr=4e-3 ema.decay=0.9,0.95
  - method=recurrent_kif method.quantile=0.9 method.memory_steps=3 method.memory_weight=1 train.lr=4e-3
