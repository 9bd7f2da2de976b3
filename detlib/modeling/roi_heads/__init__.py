"""The heads that work on ROIs."""

from typing import Any

from torch import nn

from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling import registry
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.roi_heads import box_layers, mask_layers  # noqa: F401  (they register)
from detlib.modeling.roi_heads.box_head import BoxHead
from detlib.modeling.roi_heads.mask_head import MaskHead
from detlib.modeling.sampler import Sampler


class RoiHeads(nn.Module):
    """Gives the heads their place among upstream's parameter names."""

    def __init__(self, box: BoxHead, mask: MaskHead | None) -> None:
        super().__init__()
        self.box, self.mask = box, mask


def build_roi_heads(cfg: Config, in_channels: int) -> RoiHeads:
    heads, section = cfg.MODEL.ROI_HEADS, cfg.MODEL.ROI_BOX_HEAD
    extractor: Any = registry.ROI_BOX_FEATURE_EXTRACTORS[section.FEATURE_EXTRACTOR](
        cfg, in_channels
    )
    box = BoxHead(
        extractor,
        registry.ROI_BOX_PREDICTOR[section.PREDICTOR](cfg, extractor.out_channels),
        Sampler.from_config(heads, low_quality=False),
        BoxCoder(heads.BBOX_REG_WEIGHTS, beta=1.0),
        score_threshold=heads.SCORE_THRESH,
        nms_threshold=heads.NMS,
        limit=heads.DETECTIONS_PER_IMG,
    )
    mask = None
    if cfg.MODEL.MASK_ON:
        section = cfg.MODEL.ROI_MASK_HEAD
        if section.SHARE_BOX_FEATURE_EXTRACTOR:
            raise DetlibError("Set MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR False.")
        extractor = registry.ROI_MASK_FEATURE_EXTRACTORS[section.FEATURE_EXTRACTOR](
            cfg, in_channels
        )
        predictor = registry.ROI_MASK_PREDICTOR[section.PREDICTOR](cfg, extractor.out_channels)
        mask = MaskHead(extractor, predictor)
    return RoiHeads(box, mask)
