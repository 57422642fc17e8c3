# How far the next-token distribution on old tasks has moved.
_target_: cl_sweep.replay.KlCue
