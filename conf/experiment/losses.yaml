# @package _global_
# Does MPDIoU beat CIoU? Plain IoU is the control for mpdiou_paper.
hydra:
  sweeper:
    params:
      loss: ciou,iou,diou,mpdiou,mpdiou_paper
      seed: 0,1,2,3,4
