_target_: runner.losses.reweighted.WiseIoU
alpha: 1.9
delta: 3.0
momentum: 0.01
