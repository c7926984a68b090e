_target_: runner.losses.penalised.PaperMPDIoU
