# @package _global_
# The three augmentations that make crowds.
hydra:
  sweeper:
    params:
      train.mosaic: 1,0
      mixup: 0,0.15
      train.copy_paste: 0,0.3
      seed: 0,1,2,3,4
