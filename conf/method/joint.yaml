# All tasks at once: the usual upper bound. It has an OP and no BWT.
name: joint
label: Joint training
joint: true
default_grid: train.lr=1e-4,3e-4,1e-3,3e-3
