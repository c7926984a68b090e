_target_: runner.losses.distances.L2
unit: 32.0 # pixels
