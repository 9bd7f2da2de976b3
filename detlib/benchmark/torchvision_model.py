"""torchvision's detector, built from our config and holding our weights.

With the same weights both sides propose, sample and detect alike, so they do the same work.
"""

import functools
import re
from typing import Any

from torchvision.models import ResNet, detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from detlib.benchmark.ours import Weights
from detlib.config import Config, detector_name
from detlib.errors import DetlibError

_NAMES: list[tuple[str, Any]] = [
    (r"body\.stem\.", "body."),
    (r"fpn_inner(\d)", lambda match: f"inner_blocks.{int(match[1]) - 1}.0"),
    (r"fpn_layer(\d)", lambda match: f"layer_blocks.{int(match[1]) - 1}.0"),
    (r"rpn\.head\.conv", "rpn.head.conv.0.0"),
    (r"mask\.feature_extractor\.mask_fcn(\d)", lambda match: f"mask_head.{int(match[1]) - 1}.0"),
    (r"box\.feature_extractor", "box_head"),
    (r"keypoint\.feature_extractor\.conv_fcn(\d)", lambda m: f"keypoint_head.{2 * int(m[1]) - 2}"),
    (r"(box|mask|keypoint)\.predictor", r"\1_predictor"),
]
_RETINANET_NAMES: list[tuple[str, Any]] = [
    (r"_blocks\.(\d)", lambda match: f"_blocks.{int(match[1]) - 1}"),
    ("top_blocks", "extra_blocks"),
    (r"_tower\.(\d)", lambda match: f".conv.{int(match[1]) // 2}.0"),
    (r"rpn\.head\.cls_logits", "rpn.head.cls.cls_logits"),
    (r"rpn\.head\.bbox_pred", "rpn.head.bbox.bbox_reg"),
    (r"rpn\.head\.cls", "head.classification_head"),
    (r"rpn\.head\.bbox", "head.regression_head"),
]
_NO_PEER = (
    "torchvision has no model of this shape, so there is no peer to time. It has Faster, Mask "
    "and Keypoint R-CNN and RetinaNet, on ResNet-FPN of the standard widths."
)


def build_model(cfg: Config, weights: Weights) -> Any:
    blocks = [
        sum(
            bool(re.fullmatch(rf"backbone\.body\.layer{stage}\.\d+\.conv1\.weight", k))
            for k in weights
        )
        for stage in (1, 2, 3, 4)
    ]
    resnets = cfg.MODEL.RESNETS
    if not all(blocks):
        raise DetlibError(_NO_PEER)
    body = ResNet(
        Bottleneck,
        blocks,
        groups=resnets.NUM_GROUPS,
        width_per_group=resnets.WIDTH_PER_GROUP,
        norm_layer=functools.partial(FrozenBatchNorm2d, eps=0.0),
    )
    for block in body.modules():
        if isinstance(block, Bottleneck) and resnets.STRIDE_IN_1X1:
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    for part in (body.conv1, body.layer1, body.layer2, body.layer3, body.layer4)[
        : cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT
    ]:
        part.requires_grad_(False)
    if detector_name(cfg) == "RetinaNet":
        model, rules = _retinanet(cfg, body), _NAMES + _RETINANET_NAMES
    else:
        model, rules = _two_stage(cfg, body), _NAMES
    renamed = {
        functools.reduce(lambda key, rule: re.sub(rule[0], rule[1], key), rules, name): tensor
        for name, tensor in weights.items()
        if ".cell_anchors." not in name
    }
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise DetlibError(_NO_PEER) from error
    # Our side is given resized images and stops at the masks' own size, so this side is too.
    model.transform.normalize = lambda image: image
    model.transform.resize = lambda image, target: (image, target)
    model.transform.postprocess = lambda result, *_: result
    return model


def _two_stage(cfg: Config, body: ResNet) -> Any:
    rpn, heads = cfg.MODEL.RPN, cfg.MODEL.ROI_HEADS
    family: Any = detection.MaskRCNN if cfg.MODEL.MASK_ON else detection.FasterRCNN
    if cfg.MODEL.KEYPOINT_ON:
        family = functools.partial(
            detection.KeypointRCNN, num_keypoints=cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES
        )
    sharing = 2 if rpn.FPN_POST_NMS_PER_BATCH else 1
    stages = {f"layer{stage + 1}": str(stage) for stage in range(4)}
    return family(
        BackboneWithFPN(body, stages, [256, 512, 1024, 2048], 256),
        cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES,
        rpn_pre_nms_top_n_train=rpn.PRE_NMS_TOP_N_TRAIN,
        rpn_pre_nms_top_n_test=rpn.PRE_NMS_TOP_N_TEST,
        rpn_post_nms_top_n_train=rpn.FPN_POST_NMS_TOP_N_TRAIN // sharing,
        rpn_post_nms_top_n_test=rpn.FPN_POST_NMS_TOP_N_TEST,
        rpn_batch_size_per_image=rpn.BATCH_SIZE_PER_IMAGE,
        box_batch_size_per_image=heads.BATCH_SIZE_PER_IMAGE,
        box_positive_fraction=heads.POSITIVE_FRACTION,
        box_score_thresh=heads.SCORE_THRESH,
        box_nms_thresh=heads.NMS,
        box_detections_per_img=heads.DETECTIONS_PER_IMG,
    )


def _retinanet(cfg: Config, body: ResNet) -> Any:
    net = cfg.MODEL.RETINANET
    stages = {f"layer{stage + 2}": str(stage) for stage in range(3)}
    model = detection.RetinaNet(
        BackboneWithFPN(
            body, stages, [512, 1024, 2048], 256, LastLevelP6P7(2048 if net.USE_C5 else 256, 256)
        ),
        net.NUM_CLASSES - 1,  # It needs no channel for the background.
        score_thresh=net.INFERENCE_TH,
        nms_thresh=net.NMS_TH,
        detections_per_img=cfg.TEST.DETECTIONS_PER_IMG,
        topk_candidates=net.PRE_NMS_TOP_N,
    )
    model.box_coder.weights = model.head.regression_head.box_coder.weights = (10.0, 10.0, 5.0, 5.0)
    return model
