"""Predicting a mask inside each box."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.modeling import registry
from detlib.modeling.fusion import Fusing, has_shortcut
from detlib.modeling.roi_heads.instance_head import InstanceHead, SkippedClasses, build_extractor
from detlib.modeling.sampler import Samples
from detlib.structures import Rois, RoiTargets, Targets


@registry.INSTANCE_HEADS.register("MaskHead")
class MaskHead(Fusing, InstanceHead):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        section = cfg.MODEL.ROI_MASK_HEAD
        extractors, predictors = registry.ROI_MASK_FEATURE_EXTRACTORS, registry.ROI_MASK_PREDICTOR
        self.feature_extractor = build_extractor(cfg, section, extractors, in_channels)
        channels = self.feature_extractor.out_channels
        self.predictor: Any = predictors[section.PREDICTOR](cfg, channels)
        self.skipped = SkippedClasses(cfg, section)
        self.loss_weight = float(section.LOSS_WEIGHT)
        conventions = conventions_of(cfg)
        self.continuous = conventions.continuous
        # torchvision pools its targets with unaligned ROIAlign, which looks half a pixel further.
        self.shift = 0.0 if conventions.aligned else 0.5

    def can_fuse(self) -> bool:
        """Whether the predictor may be asked for each ROI's own class alone."""
        return has_shortcut(self.predictor, "forward_class")

    def trains_on(self, samples: Samples, targets: Targets) -> Tensor:
        """The positive samples whose object has a mask."""
        ranges = ops.take(targets.edge_ranges, samples.objects)
        return samples.positive & (ranges[..., 1] > ranges[..., 0])

    def losses(self, features: list[Tensor], rois: Rois, targets: RoiTargets) -> dict[str, Tensor]:
        logits = self.logits(features, rois, targets.labels)
        height, width = logits.size(1), logits.size(2)
        windows = ops.to_continuous(rois.boxes) + self.shift if self.continuous else rois.boxes
        wanted = ops.rasterize(targets.edges, targets.edge_ranges, windows, height, width)
        errors = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none")
        return {"loss_mask": self.loss_weight * ops.masked_mean(errors.mean([1, 2]), rois.valid)}

    def forward(self, features: list[Tensor], rois: Rois, labels: Tensor) -> dict[str, Tensor]:
        return {"masks": self.skipped(self.logits(features, rois, labels).sigmoid(), labels)}

    def logits(self, features: list[Tensor], rois: Rois, labels: Tensor) -> Tensor:
        """[N, M, M] in float32, each for its ROI's label."""
        x = self.feature_extractor(features, rois)
        if self.fused:
            return self.predictor.forward_class(x, labels).float()
        else:
            logits = self.predictor(x)
            index = labels[:, None, None, None].expand(-1, 1, logits.size(2), logits.size(3))
            return torch.gather(logits, 1, index)[:, 0].float()
