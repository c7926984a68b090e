_target_: runner.losses.penalised.EIoU
