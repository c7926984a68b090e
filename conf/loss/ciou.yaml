_target_: runner.losses.penalised.CIoU
