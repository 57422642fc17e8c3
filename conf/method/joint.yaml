# All tasks at once: the usual upper bound. It has an OP and no BWT.
name: joint
label: Joint training
joint: true
