_target_: hydra_plugins.yolo_ablate.sweeper.AblationSweeper
params: null
