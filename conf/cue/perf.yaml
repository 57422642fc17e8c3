# How much the score on old tasks has dropped.
_target_: cl_sweep.replay.PerfCue
