"""Classifying and refining proposals."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.roi_heads.pooler import flat_rois, pick
from detlib.modeling.rpn.proposals import Proposals
from detlib.modeling.sampler import Sampler, Samples
from detlib.modeling.selection import all_finite, select_detections
from detlib.structures import Detections, Targets


class BoxHead(nn.Module):
    def __init__(
        self,
        feature_extractor: nn.Module,
        predictor: nn.Module,
        sampler: Sampler,
        coder: BoxCoder,
        *,
        score_threshold: float,
        nms_threshold: float,
        limit: int,
    ) -> None:
        super().__init__()
        self.feature_extractor, self.predictor = feature_extractor, predictor
        self.sampler, self.coder = sampler, coder
        self.score_threshold, self.nms_threshold, self.limit = score_threshold, nms_threshold, limit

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
        deltas = _class_deltas(deltas, labels[:, None])[:, 0]
        count = rois.valid.sum().clamp(min=1)
        return {
            "loss_classifier": ops.masked_sum(errors, rois.valid) / count,
            "loss_box_reg": self.coder.loss(deltas, rois.boxes, objects, positive) / count,
        }

    def forward(self, features: list[Tensor], proposals: Proposals, sizes: Tensor) -> Detections:
        rois, rows = flat_rois(proposals.boxes, proposals.valid)
        logits, deltas = self.predictor(self.feature_extractor(features, rois))
        finite = proposals.finite & all_finite(logits) & all_finite(deltas)

        # Probabilities sum to 1, so only this many classes of a ROI can pass the threshold.
        count = min(logits.size(1) - 1, int(1 / max(self.score_threshold, 1e-6)))
        scores, classes = logits.float().softmax(1)[:, 1:].topk(count, dim=1, sorted=False)
        labels = classes + 1
        scores = torch.where(rois.valid[:, None], scores, 0.0)
        boxes = self.coder.decode(_class_deltas(deltas, labels), rois.boxes[:, None])

        batch, total = sizes.size(0), proposals.valid.numel()
        return select_detections(
            ops.clip_boxes(ops.scatter_rows(boxes, rows, total).view(batch, -1, 4), sizes),
            ops.scatter_rows(scores, rows, total).view(batch, -1),
            ops.scatter_rows(labels, rows, total).view(batch, -1),
            finite,
            self.score_threshold,
            self.nms_threshold,
            self.limit,
        )


def _class_deltas(deltas: Tensor, labels: Tensor) -> Tensor:
    """[N, classes * 4] and [N, K] labels -> [N, K, 4]."""
    return ops.take(deltas.reshape(deltas.size(0), deltas.size(1) // 4, 4), labels)
