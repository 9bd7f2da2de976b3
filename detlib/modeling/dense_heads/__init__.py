"""Anchors and region proposals."""

from detlib.config import Config
from detlib.modeling.dense_heads import head  # noqa: F401  (registers the built-in head)
from detlib.modeling.dense_heads.anchors import AnchorGenerator
from detlib.modeling.dense_heads.proposals import ProposalSelector
from detlib.modeling.dense_heads.retinanet import RetinaNet
from detlib.modeling.dense_heads.rpn import RPN
from detlib.modeling.registry import RPN_HEADS
from detlib.modeling.sampler import Sampler


def build_rpn(cfg: Config, in_channels: int) -> RPN | RetinaNet:
    if cfg.MODEL.RETINANET_ON:
        return RetinaNet(cfg, in_channels)
    rpn = cfg.MODEL.RPN
    anchors = AnchorGenerator(rpn.ANCHOR_SIZES, rpn.ASPECT_RATIOS, rpn.ANCHOR_STRIDE)
    selector = ProposalSelector(
        pre_nms=(rpn.PRE_NMS_TOP_N_TRAIN, rpn.PRE_NMS_TOP_N_TEST),
        post_nms=(rpn.POST_NMS_TOP_N_TRAIN, rpn.POST_NMS_TOP_N_TEST),
        across_levels=(rpn.FPN_POST_NMS_TOP_N_TRAIN, rpn.FPN_POST_NMS_TOP_N_TEST),
        nms_threshold=rpn.NMS_THRESH,
        min_size=rpn.MIN_SIZE,
        shared_by_pairs=rpn.FPN_POST_NMS_PER_BATCH,
        beta=rpn.BBOX_REG_BETA,
    )
    sampler = Sampler.from_config(rpn, low_quality=True)
    rpn_head = RPN_HEADS[rpn.RPN_HEAD](cfg, in_channels, anchors.per_cell)
    return RPN(anchors, rpn_head, selector, sampler, rpn.STRADDLE_THRESH)
