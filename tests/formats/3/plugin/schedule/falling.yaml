name: falling
label: When the loss falls
factor: 1.1
memory: ${memory}
replay: ${replay}
schedule:
  _target_: my_parts.WhenLossFalls
  factor: ${..factor}
