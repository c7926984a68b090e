_target_: runner.losses.penalised.GIoU
