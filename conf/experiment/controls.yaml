# @package _global_
# Is it the timing or the amount? The gate, against four timetables that spend exactly its passes.
sweep:
  - order=all method=none,baseline,gate
  - order=all method=uniform,random,steps,end method.match=gate
