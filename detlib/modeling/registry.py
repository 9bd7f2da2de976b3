"""The replaceable parts of a detector. Every entry returns an `nn.Module`."""

from collections.abc import Callable

from torch import nn

from detlib.registry import Registry

Parts = Registry[Callable[..., nn.Module]]

# (cfg). A `Detector`.
DETECTORS = Parts("MODEL.META_ARCHITECTURE")

# (cfg, in_channels). An `RPN`, or a module with the same methods.
PROPOSAL_HEADS = Parts("MODEL.RPN.NAME")

# (cfg, in_channels). A `BoxHead`, or a module with the same methods.
BOX_HEADS = Parts("MODEL.ROI_BOX_HEAD.NAME")

# (cfg, in_channels). An `InstanceHead`, named in MODEL.ROI_HEADS.EXTRA_HEADS or as the NAME of the
# mask or the keypoint head.
INSTANCE_HEADS = Parts("instance head")

# (beta). A `BoxLoss`.
BOX_LOSSES = Parts("BBOX_REG_LOSS")

# (cfg). Maps normalised [B, 3, H, W] images to a list of feature maps, finest first, each with
# `out_channels` channels.
BACKBONES = Parts("MODEL.BACKBONE.CONV_BODY")

# (cfg, in_channels, num_anchors). Maps that list to two: [B, A, H, W] logits and [B, A * 4, H, W]
# deltas. A class that defines `forward_patches` is trained at the sampled anchors alone.
RPN_HEADS = Parts("MODEL.RPN.RPN_HEAD")

# (cfg, in_channels). Maps the feature list and `Rois` to a row of `out_channels` for each ROI.
ROI_BOX_FEATURE_EXTRACTORS = Parts("MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR")
ROI_MASK_FEATURE_EXTRACTORS = Parts("MODEL.ROI_MASK_HEAD.FEATURE_EXTRACTOR")
ROI_KEYPOINT_FEATURE_EXTRACTORS = Parts("MODEL.ROI_KEYPOINT_HEAD.FEATURE_EXTRACTOR")

# (cfg, in_channels). Maps those rows to [N, classes] logits and [N, classes * 4] deltas.
ROI_BOX_PREDICTOR = Parts("MODEL.ROI_BOX_HEAD.PREDICTOR")

# (cfg, in_channels). Maps them to [N, classes, M, M] logits. A class that defines
# `forward_class(x, labels)` is asked only for the [N, M, M] that are used.
ROI_MASK_PREDICTOR = Parts("MODEL.ROI_MASK_HEAD.PREDICTOR")

# (cfg, in_channels). Maps them to [N, keypoints, S, S] logits.
ROI_KEYPOINT_PREDICTOR = Parts("MODEL.ROI_KEYPOINT_HEAD.PREDICTOR")
