_target_: runner.losses.penalised.SIoU
