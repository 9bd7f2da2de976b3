"""Predicting a mask inside each box."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.registry import opts_in
from detlib.modeling.roi_heads.pooler import flat_rois, pick, unflatten
from detlib.modeling.sampler import Samples
from detlib.structures import Detections, Rois, Targets


class MaskHead(nn.Module):
    def __init__(self, feature_extractor: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.feature_extractor, self.predictor = feature_extractor, predictor
        self.predicts_one_class = opts_in(predictor, "forward_class")

    def trains_on(self, samples: Samples, targets: Targets) -> Tensor:
        """The positive samples whose object has a mask."""
        ranges = ops.take(targets.edge_ranges, samples.objects)
        return samples.positive & (ranges[..., 1] > ranges[..., 0])

    def loss(self, features: list[Tensor], samples: Samples, targets: Targets, size: int) -> Tensor:
        rois, rows = flat_rois(samples.boxes, self.trains_on(samples, targets), size)
        labels = pick(ops.take(targets.labels, samples.objects), rows)
        logits = self._logits(features, rois, labels)
        ranges = pick(ops.take(targets.edge_ranges, samples.objects), rows) * rois.valid[:, None]
        wanted = ops.rasterize(targets.edges, ranges, rois.boxes, logits.size(1), logits.size(2))
        errors = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none")
        return ops.masked_sum(errors.mean([1, 2]), rois.valid) / rois.valid.sum().clamp(min=1)

    def forward(self, features: list[Tensor], detections: Detections) -> Tensor:
        """Probabilities, [B, D, M, M]."""
        rois, rows = flat_rois(detections.boxes, detections.valid)
        masks = self._logits(features, rois, pick(detections.labels, rows)).sigmoid()
        return unflatten(masks, rows, detections.valid)

    def _logits(self, features: list[Tensor], rois: Rois, labels: Tensor) -> Tensor:
        x = self.feature_extractor(features, rois)
        if hasattr(self.predictor, "forward_class"):  # TorchScript drops a false branch
            if self.predicts_one_class:
                return self.predictor.forward_class(x, labels).float()  # type: ignore[operator]
        logits = self.predictor(x)
        index = labels[:, None, None, None].expand(-1, 1, logits.size(2), logits.size(3))
        return torch.gather(logits, 1, index)[:, 0].float()
