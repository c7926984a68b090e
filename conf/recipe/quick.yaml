# @package _global_
# Minutes on a CPU, from random weights.
recipe: quick
model: yolo26n.yaml
imgsz: 256
epochs: 30
batch: 8
train:
  optimizer: AdamW
  lr0: 0.004
  warmup_bias_lr: 0.0
  nbs: null
  close_mosaic: 0.1667
