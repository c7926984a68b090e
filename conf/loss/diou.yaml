_target_: runner.losses.penalised.DIoU
