# A small Cascade Mask R-CNN for your own data, on a machine with no GPU: give DATASETS.TRAIN.
# In a few minutes, many cheap steps teach more than a few steps of a large model.
_BASE_: finetune.yaml
MODEL:
  WEIGHT: hf://timm/resnet18.tv_in1k
  BACKBONE:
    CONV_BODY: R-18-FPN
  RESNETS:
    BACKBONE_OUT_CHANNELS: 64
  FPN:
    USE_GN: True
  GROUP_NORM:
    NUM_GROUPS: 8
  RPN:
    ANCHOR_SIZES: (20, 40, 80, 160, 320)
    FG_IOU_THRESHOLD: 0.6
    STRADDLE_THRESH: -1
    PRE_NMS_TOP_N_TRAIN: 500
    PRE_NMS_TOP_N_TEST: 500
    FPN_POST_NMS_TOP_N_TRAIN: 1000
    FPN_POST_NMS_TOP_N_TEST: 200
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 64
    POSITIVE_FRACTION: 0.6
  ROI_BOX_HEAD:
    NAME: CascadeBoxHead
    MLP_HEAD_DIM: 256
  ROI_MASK_HEAD:
    CONV_LAYERS: (64, 64, 64, 64)
    USE_GN: True
    POOLER_SCALES: (0.25,)  # In images this small, only the finest map shows an outline.
    LOSS_WEIGHT: 4  # Three stages of box losses would otherwise drown it.
INPUT:
  MIN_SIZE_TRAIN: 320
  MAX_SIZE_TRAIN: 533
  MIN_SIZE_TEST: 384
  MAX_SIZE_TEST: 640
  ZOOM_TRAIN: (0.65, 1.25)
  COPY_PASTE: 1.0
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0015
  BACKBONE_LR_FACTOR: 0.06
  EMA_DECAY: 0.99
  EPOCHS: 8
  MIN_ITER: 640
  WARMUP_ITERS: 50
  VALIDATIONS: 2
  CHECKPOINT_PERIOD: 500
