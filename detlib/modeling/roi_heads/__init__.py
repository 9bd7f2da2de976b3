"""The heads that work on ROIs."""

from typing import Any

from torch import nn

from detlib.config import Config
from detlib.modeling import registry
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.roi_heads import box_layers, mask_layers  # noqa: F401  (they register)
from detlib.modeling.roi_heads.box_head import BoxHead
from detlib.modeling.roi_heads.keypoint_head import KeypointHead
from detlib.modeling.roi_heads.mask_head import MaskHead
from detlib.modeling.sampler import Sampler


class RoiHeads(nn.Module):
    """Gives the heads their place among upstream's parameter names. Any may be absent."""

    def __init__(
        self,
        box: BoxHead | None = None,
        mask: MaskHead | None = None,
        keypoint: KeypointHead | None = None,
    ) -> None:
        super().__init__()
        self.box, self.mask, self.keypoint = box, mask, keypoint


def build_roi_heads(cfg: Config, in_channels: int) -> RoiHeads:
    model, heads = cfg.MODEL, cfg.MODEL.ROI_HEADS
    if model.RPN_ONLY or model.RETINANET_ON:
        return RoiHeads()

    def parts(kind: str, shared: nn.Module | None = None) -> tuple[nn.Module, nn.Module]:
        section = model[f"ROI_{kind}_HEAD"]
        extractor: Any = shared
        if not section.get("SHARE_BOX_FEATURE_EXTRACTOR"):
            extractors = getattr(registry, f"ROI_{kind}_FEATURE_EXTRACTORS")
            extractor = extractors[section.FEATURE_EXTRACTOR](cfg, in_channels)
        predictors = getattr(registry, f"ROI_{kind}_PREDICTOR")
        return extractor, predictors[section.PREDICTOR](cfg, extractor.out_channels)

    box = BoxHead(
        *parts("BOX"),
        Sampler.from_config(heads, low_quality=False),
        BoxCoder(heads.BBOX_REG_WEIGHTS, heads.BBOX_REG_BETA),
        score_threshold=heads.SCORE_THRESH,
        class_agnostic=model.CLS_AGNOSTIC_BBOX_REG,
    )
    return RoiHeads(
        box,
        MaskHead(*parts("MASK", box.feature_extractor)) if model.MASK_ON else None,
        KeypointHead(*parts("KEYPOINT", box.feature_extractor)) if model.KEYPOINT_ON else None,
    )
