_target_: runner.losses.reweighted.FocalEIoU
gamma: 0.5
