_target_: runner.losses.modifiers.Focaler
d: 0.0
u: 0.95
defaults:
  - /loss@base: ciou
  - _self_
