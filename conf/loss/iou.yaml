_target_: runner.losses.penalised.IoU
