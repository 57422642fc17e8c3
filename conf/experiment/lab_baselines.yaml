# @package _global_
# Every method under recipe=lab, with the setting that won its tuning (analysis/conf, lab_tuning).
# Each is compared with uniform, by paired t-tests of OP with Holm's correction and a margin of 1.5 points.
defaults:
  - override /stream: standard_cl
  - override /model: smollm2_135m
  - override /recipe: lab

study: lab_baselines
model:
  precision: bf16
sweep:
  - seed=21,22 order=all method=uniform method.passes=4 train.lr=4e-3
  - seed=21,22 order=all method=joint,per_task,inclora,agem,mix,ssr method.projects=gradient train.lr=4e-3
  - seed=21,22 order=all method=moelora,mir,aim_merging method.memory_weight=1
  - seed=21,22 order=all method=none train.lr=1e-3
  - seed=21,22 order=all method=ewc method.strength=1000
  - seed=21,22 order=all method=olora method.strength=0.05
  - seed=21,22 order=all method=nlora,forever method.strength=1e-4 method.product=paper method.restart_warmup=null
  - seed=21,22 order=all method=lwf,magmax method.strength=0.5
  - seed=21,22 order=all method=migu method.strength=0.4 method.rule=paper
  - seed=21,22 order=all method=derpp method.strength=0.3
  - seed=21,22 order=all method=sapt method.strength=0.1
  - seed=21,22 order=all method=task_arithmetic method.strength=1
  - seed=21,22 order=all method=tasl method.quantile=0.8 method.skipped_steps=50
  - seed=21,22 order=all method=recurrent_kif method.quantile=0.9 method.memory_weight=1
  - seed=21,22 order=all method=sure method.decay=0.95
  - seed=21,22 order=all method=lwf method.strength=0.5 schedule=uniform schedule.passes=4
  - seed=21,22 order=all method=recurrent_kif method.quantile=0.9 method.memory_weight=1 ema.decay=0.9
