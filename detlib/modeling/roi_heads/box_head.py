"""Classifying and refining proposals."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.dense_heads.proposals import Proposals
from detlib.modeling.roi_heads.pooler import flat_rois, pick, unflatten
from detlib.modeling.sampler import Sampler, Samples
from detlib.modeling.selection import Candidates, all_finite
from detlib.structures import Targets


class BoxHead(nn.Module):
    def __init__(
        self,
        feature_extractor: nn.Module,
        predictor: nn.Module,
        sampler: Sampler,
        coder: BoxCoder,
        *,
        score_threshold: float,
        class_agnostic: bool,
    ) -> None:
        super().__init__()
        self.feature_extractor, self.predictor = feature_extractor, predictor
        self.sampler, self.coder = sampler, coder
        self.score_threshold, self.class_agnostic = score_threshold, class_agnostic

    def sample(self, proposals: Proposals, targets: Targets) -> Samples:
        """The objects' own boxes count as proposals too."""
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        return self.sampler(boxes, torch.cat([proposals.valid, targets.valid], 1), targets)

    def losses(
        self, features: list[Tensor], samples: Samples, targets: Targets
    ) -> dict[str, Tensor]:
        rois, rows = flat_rois(samples.boxes, samples.valid)
        logits, deltas = self.predictor(self.feature_extractor(features, rois))
        positive = pick(samples.positive, rows)
        labels = pick(ops.take(targets.labels, samples.objects), rows) * positive
        objects = pick(ops.take(targets.boxes, samples.objects), rows)
        errors = F.cross_entropy(logits.float(), labels, reduction="none")
        deltas = self._class_deltas(deltas, labels[:, None])[:, 0]
        count = rois.valid.sum().clamp(min=1)
        return {
            "loss_classifier": ops.masked_sum(errors, rois.valid) / count,
            "loss_box_reg": self.coder.loss(deltas, rois.boxes, objects, positive) / count,
        }

    def forward(self, features: list[Tensor], proposals: Proposals, sizes: Tensor) -> Candidates:
        rois, rows = flat_rois(proposals.boxes, proposals.valid)
        logits, deltas = self.predictor(self.feature_extractor(features, rois))
        finite = proposals.finite & all_finite(logits) & all_finite(deltas)

        # Probabilities sum to 1, so only this many classes of a ROI can pass the threshold.
        count = min(logits.size(1) - 1, int(1 / max(self.score_threshold, 1e-6)))
        scores, classes = logits.float().softmax(1)[:, 1:].topk(count, dim=1, sorted=False)
        labels = classes + 1
        boxes = self.coder.decode(self._class_deltas(deltas, labels), rois.boxes[:, None])

        valid = proposals.valid
        return Candidates(
            ops.clip_boxes(unflatten(boxes, rows, valid).flatten(1, 2), sizes),
            unflatten(scores, rows, valid).flatten(1),
            unflatten(labels, rows, valid).flatten(1),
            finite,
        )

    def _class_deltas(self, deltas: Tensor, labels: Tensor) -> Tensor:
        """[N, classes * 4] and [N, K] labels -> [N, K, 4]."""
        if self.class_agnostic:
            return deltas[:, None, -4:].expand(-1, labels.size(1), -1)
        return ops.take(deltas.reshape(deltas.size(0), deltas.size(1) // 4, 4), labels)
