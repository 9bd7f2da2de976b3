"""The R-CNNs and Panoptic FPN: one model for eager runs, CUDA graphs and TorchScript."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from detlib import ops
from detlib.config import Config
from detlib.modeling.backbone import build_backbone
from detlib.modeling.dense_heads.outputs import AnchorOutputs
from detlib.modeling.dense_heads.semantic import SemanticHead
from detlib.modeling.detectors.base import Detector
from detlib.modeling.detectors.checks import check_anchor_head, check_roi_heads, probe_features
from detlib.modeling.registry import DETECTORS, PROPOSAL_HEADS
from detlib.modeling.roi_heads import RoiHeads
from detlib.modeling.sampler import Samples
from detlib.modeling.selection import Candidates, DetectionSelector, all_finite
from detlib.structures import Detections, Images, Targets


class Sampled(NamedTuple):
    """A training step, up to the choice of ROIs. Its last three entries are `SampledStep`'s."""

    features: list[Tensor]
    sizes: Tensor
    targets: Targets
    anchor_outputs: AnchorOutputs
    samples: Samples
    rois: Tensor
    instances: Tensor
    most_instances: int


@DETECTORS.register("GeneralizedRCNN")
class GeneralizedRCNN(Detector):
    """A backbone, a proposal network, a box head, any instance heads, and maybe a semantic one."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        heads = cfg.MODEL.ROI_HEADS
        self.backbone = build_backbone(cfg)
        self.rpn: Any = PROPOSAL_HEADS[cfg.MODEL.RPN.NAME](cfg, self.backbone.out_channels)
        self.roi_heads: Any = RoiHeads(cfg, self.backbone.out_channels)
        self.selector = DetectionSelector(heads.SCORE_THRESH, heads.NMS, heads.DETECTIONS_PER_IMG)
        self.semantic: SemanticHead | None = None
        if cfg.MODEL.PANOPTIC_ON:
            self.semantic = SemanticHead(cfg, self.backbone.out_channels)

    def check_parts(self) -> None:
        features = probe_features(self.backbone)
        check_anchor_head(self.cfg, self.rpn, features, "MODEL.RPN.ANCHOR_STRIDE")
        check_roi_heads(self.cfg, self.roi_heads, features)

    def losses(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        sampled = self.sample(images, targets)
        return self.instance_losses(sampled, self.box_losses(sampled), None)

    @torch.jit.export
    def sample(self, images: Images, targets: Targets) -> Sampled:
        features, sizes = self.features(images), images.sizes
        if not torch.jit.is_scripting():
            features = ops.share_gradient(features)
        outputs = self.rpn(features)
        drawn = self.roi_heads.box.sample(self.rpn.propose(outputs, sizes), targets)
        samples = Samples(drawn[0], drawn[1], drawn[2], drawn[3], drawn[4], sizes)
        instances, most = self.roi_heads.count_instances(samples, targets), 0
        if self.roi_heads.has_instance_heads:
            most = sizes.size(0) * self.roi_heads.box.sampler.most_positives(samples)
        rois = samples.valid.sum()
        return Sampled(features, sizes, targets, outputs, samples, rois, instances, most)

    @torch.jit.export
    def box_losses(self, sampled: Sampled) -> dict[str, Tensor]:
        features, targets = sampled.features, sampled.targets
        losses = self.roi_heads.box.losses(features, sampled.samples, targets)
        losses.update(self.rpn.losses(features, sampled.anchor_outputs, sampled.sizes, targets))
        if self.semantic is not None:
            labels = targets.image_fields.get("semantic")
            assert labels is not None, "A panoptic model's targets need a `semantic` LabelMap."
            losses["loss_sem_seg"] = self.semantic.loss(self.semantic(features), labels)
        return losses

    @torch.jit.export
    def instance_losses(
        self, sampled: Sampled, losses: dict[str, Tensor], size: int | None
    ) -> dict[str, Tensor]:
        """`losses` and those of the instance heads, on `size` ROIs: `instances` or more."""
        losses = losses.copy()
        if sampled.most_instances > 0:
            rows = ops.rows_for(sampled.instances) if size is None else size
            features, samples, targets = sampled.features, sampled.samples, sampled.targets
            losses.update(self.roi_heads.instance_losses(features, samples, targets, rows))
        return losses

    def detect(self, images: Images) -> Detections:
        features = self.features(images)
        return self._finish(features, self._candidates(features, images.sizes), images.sizes)

    @torch.jit.export
    def candidates(self, images: Images) -> Candidates:
        return self._candidates(self.features(images), images.sizes)

    @torch.jit.export
    def detect_among(self, images: Images, candidates: Candidates) -> Detections:
        return self._finish(self.features(images), candidates, images.sizes)

    def _finish(self, features: list[Tensor], candidates: Candidates, sizes: Tensor) -> Detections:
        found = self.roi_heads(features, self.selector(candidates))
        if self.semantic is not None:
            logits = self.semantic(features)
            boxes, scores, labels, valid, finite, masks, keypoints, fields = found[:8]
            finite, maps = finite & all_finite(logits), {"semantic": logits, "input_size": sizes}
            found = Detections(boxes, scores, labels, valid, finite, masks, keypoints, fields, maps)
        return found

    def _candidates(self, features: list[Tensor], sizes: Tensor) -> Candidates:
        return self.roi_heads.box(features, self.rpn.propose(self.rpn(features), sizes), sizes)
