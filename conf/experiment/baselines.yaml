# @package _global_
# Table 1 of FOREVER (arXiv 2601.03938), with every other method that we have. `tables --published` adds its figures.
sweep:
  - stream=standard_cl,long_seq,superni order=all method=none,joint,mix,uniform,ewc,forever
  - stream=standard_cl,long_seq,superni order=all method=inclora,olora,nlora,per_task,moelora,sapt,lwf,migu,agem
  - stream=standard_cl,long_seq,superni order=all method=derpp,mir,sure,ssr
  - stream=standard_cl,long_seq,superni order=all method=inflora,gainlora,treelora,sdlora,clora,osft,sdft
  - stream=standard_cl,long_seq,superni order=all method=magmax,task_arithmetic,tasl,recurrent_kif,aim_merging
