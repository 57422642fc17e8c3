_target_: my_parts.LossCue
