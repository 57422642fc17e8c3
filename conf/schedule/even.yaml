# A budget of passes, at even steps of the adapter's drift.
name: even
label: Even drift
_target_: cl_sweep.replay.EvenDrift
memory: ${memory}
replay: ${replay}
# Passes in each task that has a memory. `match` takes them, task by task, from another run instead.
passes: 6
match: null
