_target_: runner.losses.modifiers.Mix
weight: 0.5 # of the first
defaults:
  - /loss@first: ciou
  - /loss@second: nwd
  - _self_
