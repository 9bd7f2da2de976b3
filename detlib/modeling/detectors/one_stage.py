"""The detectors with no ROI heads: RetinaNet, and the proposal network by itself."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from detlib import ops
from detlib.config import Config
from detlib.modeling.backbone import build_backbone
from detlib.modeling.dense_heads.retinanet_head import RetinaNetHead
from detlib.modeling.detectors.base import Detector
from detlib.modeling.detectors.checks import check_anchor_head, probe_features
from detlib.modeling.registry import DETECTORS, PROPOSAL_HEADS
from detlib.modeling.selection import Candidates, DetectionSelector
from detlib.structures import Detections, Images, Targets


class OneStageDetector(Detector):
    """A `backbone`, a dense head, which upstream's files call `rpn`, and a `selector`."""

    if TYPE_CHECKING:  # TorchScript would take these for attributes that are not modules.
        rpn: Any
        selector: DetectionSelector

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.clips_after_nms = False

    def losses(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        features = self.features(images)
        return self.rpn.losses(features, self.rpn(features), images.sizes, targets)

    def detect(self, images: Images) -> Detections:
        return self.detect_among(images, self.candidates(images))

    @torch.jit.export
    def candidates(self, images: Images) -> Candidates:
        return self.rpn.candidates(self.rpn(self.features(images)), images.sizes)

    @torch.jit.export
    def detect_among(self, images: Images, candidates: Candidates) -> Detections:
        found = self.selector(candidates)
        if not self.clips_after_nms:
            return found
        boxes = ops.clip_boxes(found.boxes, images.sizes, True)
        scores, labels, valid, finite = found[1:5]
        return Detections(boxes, scores, labels, valid, finite, None, None, found.fields)


@DETECTORS.register("RetinaNet")
class RetinaNet(OneStageDetector):
    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        settings = cfg.MODEL.RETINANET
        self.backbone = build_backbone(cfg, from_p3=True)
        self.rpn = RetinaNetHead(cfg, self.backbone.out_channels)
        self.clips_after_nms = not self.rpn.clips
        self.selector = DetectionSelector(
            settings.INFERENCE_TH, settings.NMS_TH, cfg.TEST.DETECTIONS_PER_IMG
        )

    def check_parts(self) -> None:
        features = probe_features(self.backbone)
        check_anchor_head(self.cfg, self.rpn, features, "MODEL.RETINANET.ANCHOR_STRIDES")


@DETECTORS.register("ProposalNetwork")
class ProposalNetwork(OneStageDetector):
    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        settings = cfg.MODEL.RPN
        self.proposals_only = True
        self.backbone = build_backbone(cfg)
        self.rpn = PROPOSAL_HEADS[settings.NAME](cfg, self.backbone.out_channels)
        limit = settings["FPN_POST_NMS_TOP_N_TEST" if settings.USE_FPN else "POST_NMS_TOP_N_TEST"]
        self.selector = DetectionSelector(0.0, 0.0, limit)  # Proposals have had their NMS.

    def check_parts(self) -> None:
        features = probe_features(self.backbone)
        check_anchor_head(self.cfg, self.rpn, features, "MODEL.RPN.ANCHOR_STRIDE")
