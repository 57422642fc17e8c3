name: falling
label: When the loss falls
_target_: my_parts.WhenLossFalls
memory: ${memory}
replay: ${replay}
