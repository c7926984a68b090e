_target_: runner.losses.penalised.MPDIoU
floor: null # -1 gives the popular recipe's clamp
