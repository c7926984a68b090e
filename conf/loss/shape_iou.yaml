_target_: runner.losses.penalised.ShapeIoU
k: 0.0
