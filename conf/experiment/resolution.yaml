# @package _global_
# Is the loss's gain larger at 960 px? Both sizes take the same batches and steps.
batch: 16
train:
  nbs: 64
hydra:
  sweeper:
    params:
      loss: ciou,mpdiou
      imgsz: 640,960
      seed: 0,1,2,3,4
