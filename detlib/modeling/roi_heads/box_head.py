"""Classifying and refining proposals."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.dense_heads.proposals import Proposals
from detlib.modeling.registry import BOX_HEADS, ROI_BOX_FEATURE_EXTRACTORS, ROI_BOX_PREDICTOR
from detlib.modeling.roi_heads.rows import flat_rois, pick, targets_of, unflatten
from detlib.modeling.sampler import Sampler, Samples
from detlib.modeling.selection import Candidates, all_finite
from detlib.structures import Rois, RoiTargets, Targets


@BOX_HEADS.register("BoxHead")
class BoxHead(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        section, heads = cfg.MODEL.ROI_BOX_HEAD, cfg.MODEL.ROI_HEADS
        extractor = ROI_BOX_FEATURE_EXTRACTORS[section.FEATURE_EXTRACTOR](cfg, in_channels)
        self.feature_extractor = extractor
        self.predictor = ROI_BOX_PREDICTOR[section.PREDICTOR](cfg, extractor.out_channels)
        self.sampler = Sampler.from_config(heads, low_quality=False)
        self.coder = BoxCoder.from_config(heads, heads.BBOX_REG_WEIGHTS)
        self.score_threshold = heads.SCORE_THRESH
        self.class_agnostic = cfg.MODEL.CLS_AGNOSTIC_BBOX_REG
        self.continuous = conventions_of(cfg).continuous

    def sample(self, proposals: Proposals, targets: Targets) -> Samples:
        """The objects' own boxes count as proposals too."""
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        return self.sampler(boxes, torch.cat([proposals.valid, targets.valid], 1), targets)

    def losses(
        self, features: list[Tensor], samples: Samples, targets: Targets
    ) -> dict[str, Tensor]:
        return self.losses_and_deltas(features, samples, targets)[0]

    def losses_and_deltas(
        self, features: list[Tensor], samples: Samples, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Also the deltas of each ROI for its own class, and the rows of `flat_rois`."""
        rois, rows = flat_rois(samples.boxes, samples.valid)
        matched = targets_of(rois, pick(samples.objects, rows), targets)
        x = self.feature_extractor(features, rois)
        positive = pick(samples.positive, rows)
        losses, deltas = self._class_and_box_losses(x, rois, positive, matched)
        losses.update(self.extra_losses(x, rois, positive, matched))
        return losses, deltas, rows

    def extra_losses(
        self, x: Tensor, rois: Rois, positive: Tensor, targets: RoiTargets
    ) -> dict[str, Tensor]:
        """For a subclass: more losses from `x`, the feature extractor's row for each ROI.

        `targets` means something only in the `positive` rows.
        """
        return {}

    def _class_and_box_losses(
        self, x: Tensor, rois: Rois, positive: Tensor, targets: RoiTargets
    ) -> tuple[dict[str, Tensor], Tensor]:
        logits, deltas = self.predictor(x)
        labels, objects = targets.labels * positive, targets.boxes
        errors = F.cross_entropy(logits.float(), labels, reduction="none")
        deltas = self._class_deltas(deltas, labels[:, None])[:, 0]
        count = rois.valid.sum().clamp(min=1)
        losses = {
            "loss_classifier": ops.masked_sum(errors, rois.valid) / count,
            "loss_box_reg": self.coder.loss(deltas, rois.boxes, objects, positive) / count,
        }
        return losses, deltas

    def forward(self, features: list[Tensor], proposals: Proposals, sizes: Tensor) -> Candidates:
        rois, rows = flat_rois(proposals.boxes, proposals.valid)
        logits, deltas = self.predictor(self.feature_extractor(features, rois))
        finite = proposals.finite & all_finite(logits) & all_finite(deltas)

        probabilities = logits.float().softmax(1)
        return self.candidates(probabilities, deltas, rois, rows, proposals.valid, sizes, finite)

    def candidates(
        self,
        probabilities: Tensor,
        deltas: Tensor,
        rois: Rois,
        rows: Tensor,
        valid: Tensor,
        sizes: Tensor,
        finite: Tensor,
    ) -> Candidates:
        """From a row for each of the `rois` that `flat_rois` made of the `valid` slots."""
        # Probabilities sum to 1, so only this many classes of a ROI can pass the threshold.
        count = min(probabilities.size(1) - 1, int(1 / max(self.score_threshold, 1e-6)))
        scores, classes = probabilities[:, 1:].topk(count, dim=1, sorted=False)
        labels = classes + 1
        boxes = self.coder.decode(self._class_deltas(deltas, labels), rois.boxes[:, None])
        boxes = ops.clip_boxes(unflatten(boxes, rows, valid).flatten(1, 2), sizes, self.continuous)
        scores = unflatten(scores, rows, valid).flatten(1)
        if self.continuous:
            scores = scores * ops.has_extent(boxes)
        return Candidates(boxes, scores, unflatten(labels, rows, valid).flatten(1), finite)

    def _class_deltas(self, deltas: Tensor, labels: Tensor) -> Tensor:
        """[N, classes * 4] and [N, K] labels -> [N, K, 4]."""
        if self.class_agnostic:
            return deltas[:, None, -4:].expand(-1, labels.size(1), -1)
        return ops.take(deltas.reshape(deltas.size(0), deltas.size(1) // 4, 4), labels)
