_target_: runner.losses.distances.NWD
c: 12.8 # pixels
