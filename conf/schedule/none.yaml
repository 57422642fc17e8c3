# No replay passes, even for a method that has some of its own.
name: none
label: No replay
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
