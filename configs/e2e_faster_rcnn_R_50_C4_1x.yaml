# Faster R-CNN, ResNet-50 with its last stage as the head, on COCO.
MODEL:
  WEIGHT: hf://timm/resnet50.tv_in1k
DATASETS:
  TRAIN: (coco_2017_train,)
  TEST: (coco_2017_val,)
SOLVER:
  BASE_LR: 0.01
  WEIGHT_DECAY: 0.0001
  STEPS: (120000, 160000)
  MAX_ITER: 180000
  IMS_PER_BATCH: 8
