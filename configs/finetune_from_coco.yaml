# Mask R-CNN for your own data, from a model that was trained on COCO: give DATASETS.TRAIN.
_BASE_: finetune.yaml
MODEL:
  WEIGHT: zoo://torchvision/maskrcnn_resnet50_fpn_v2
  ROI_MASK_HEAD:
    LOSS_WEIGHT: 1  # The weights were trained with this.
SOLVER:
  OPTIMIZER: AdamW  # Muon's gain is in layers that start untrained.
  BASE_LR: 0.0001
  BACKBONE_LR_FACTOR: 1
  EPOCHS: 12
  MIN_ITER: 600
