_target_: runner.losses.modifiers.Inner
ratio: 0.7
defaults:
  - /loss@base: ciou
  - _self_
