# @package _global_
# Under SGD, because AdamW multiplies the decay by its small learning rate.
train:
  optimizer: SGD
  lr0: 0.01
hydra:
  sweeper:
    params:
      mixup: 0,0.15,0.5
      weight_decay: 0.0005,0.001
      seed: 0,1,2,3,4
