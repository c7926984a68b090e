_target_: runner.losses.penalised.PIoU
