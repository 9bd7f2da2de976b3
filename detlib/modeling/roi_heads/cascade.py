"""Cascade R-CNN's box head: each stage refines the boxes of the one before."""

from typing import Any

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.modeling.dense_heads.proposals import Proposals
from detlib.modeling.registry import BOX_HEADS
from detlib.modeling.roi_heads.box_head import BoxHead
from detlib.modeling.roi_heads.pooler import Pooler
from detlib.modeling.roi_heads.rows import flat_rois, pick, unflatten
from detlib.modeling.sampler import Samples
from detlib.modeling.selection import Candidates, all_finite
from detlib.structures import Rois, Targets


@BOX_HEADS.register("CascadeBoxHead")
class CascadeBoxHead(BoxHead):
    """It is the first stage itself, so that a plain box head's weights can start it."""

    def __init__(self, cfg: Config, in_channels: int) -> None:
        cfg = cfg.derive({"MODEL.CLS_AGNOSTIC_BBOX_REG": True})
        super().__init__(cfg, in_channels)
        self.later: Any = nn.ModuleList()
        cascade = cfg.MODEL.CASCADE
        for iou, weights in zip(cascade.IOU_THRESHOLDS, cascade.BBOX_REG_WEIGHTS, strict=True):
            own = {"FG_IOU_THRESHOLD": iou, "BG_IOU_THRESHOLD": iou, "BBOX_REG_WEIGHTS": weights}
            stage = cfg.derive({f"MODEL.ROI_HEADS.{key}": value for key, value in own.items()})
            self.later.append(BoxHead(stage, in_channels))
        self.stages = len(self.later) + 1
        for module in self.modules():
            if isinstance(module, Pooler):  # The pyramid gets one head's worth of gradient.
                module.gradient_scale = 1 / self.stages

    def losses(
        self, features: list[Tensor], samples: Samples, targets: Targets
    ) -> dict[str, Tensor]:
        """Later stages label the refined boxes anew, and draw no new sample."""
        sizes = samples.sizes
        assert sizes is not None
        own, deltas, rows = self.losses_and_deltas(features, samples, targets)
        losses = _of_stage(own, 0)
        refined = self.coder.decode(deltas.detach(), pick(samples.boxes, rows))
        for number, stage in enumerate(self.later):
            boxes = ops.clip_boxes(unflatten(refined, rows, samples.valid), sizes, self.continuous)
            valid = samples.valid & ops.has_extent(boxes, 1e-6)
            matches = stage.sampler.matcher(boxes, targets)
            positive = (matches >= 0) & valid
            samples = Samples(samples.chosen, boxes, matches * positive, positive, valid, sizes)
            own, deltas, rows = stage.losses_and_deltas(features, samples, targets)
            losses.update(_of_stage(own, number + 1))
            refined = stage.coder.decode(deltas.detach(), pick(boxes, rows))
        return losses

    def forward(self, features: list[Tensor], proposals: Proposals, sizes: Tensor) -> Candidates:
        """The mean of the stages' probabilities, with the last stage's boxes."""
        valid = proposals.valid
        rois, rows = flat_rois(proposals.boxes, valid)
        logits, deltas = self.predictor(self.feature_extractor(features, rois))
        total, boxes = logits.float().softmax(1), self.coder.decode(deltas[:, -4:], rois.boxes)
        for stage in self.later:
            boxes = ops.clip_boxes(unflatten(boxes, rows, valid), sizes, self.continuous)
            rois = Rois(pick(boxes, rows), rois.images, rois.valid)
            logits, deltas = stage.predictor(stage.feature_extractor(features, rois))
            total = total + logits.float().softmax(1)
            boxes = stage.coder.decode(deltas[:, -4:], rois.boxes)
        finite = proposals.finite & all_finite(total) & all_finite(boxes)
        # The boxes are final, so there is nothing left for deltas to add.
        final, no_deltas = Rois(boxes, rois.images, rois.valid), torch.zeros_like(boxes)
        return self.candidates(total / self.stages, no_deltas, final, rows, valid, sizes, finite)


def _of_stage(losses: dict[str, Tensor], stage: int) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for name, loss in losses.items():
        named[name.replace("classifier", "cls") + "_stage" + str(stage)] = loss
    return named
