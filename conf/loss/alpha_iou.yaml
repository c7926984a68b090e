_target_: runner.losses.reweighted.AlphaIoU
alpha: 3.0
