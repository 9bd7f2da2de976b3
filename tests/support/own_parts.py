"""A detector and a head of a user's own, written as the manual describes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import add_keys, num_classes
from detlib.modeling import (
    BoxHead,
    Candidates,
    DetectionSelector,
    Detector,
    InstanceHead,
    Pooler,
    build_backbone,
    registry,
)
from detlib.structures import Detections, Images, Rois, RoiTargets, Targets

add_keys({"MODEL.SIZE_HEAD.WEIGHT": 1.0, "MODEL.SIZE_HEAD.NOTE": ""})


@registry.DETECTORS.register("AnchorFree")
class AnchorFree(Detector):
    """Each cell at stride 8 near an object's centre predicts its class and its four sides."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.backbone = build_backbone(cfg)
        channels = self.backbone.out_channels
        self.tower = nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU())
        self.classes, self.sides = nn.Conv2d(16, num_classes(cfg) - 1, 1), nn.Conv2d(16, 4, 1)
        nn.init.constant_(self.classes.bias, -3)
        self.selector = DetectionSelector(0.02, 0.5, 10)

    def predict(self, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        x = self.tower(self.features(images)[1])
        rows = torch.arange(x.size(2), device=x.device)[:, None].expand(-1, x.size(3))
        columns = torch.arange(x.size(3), device=x.device).expand(x.size(2), -1)
        points = torch.stack([columns, rows], 2).flatten(0, 1) * 8.0 + 4
        sides = 12 * F.softplus(self.sides(x).flatten(2).transpose(1, 2).float())
        boxes = torch.cat([points - sides[..., :2], points + sides[..., 2:]], 2)
        return self.classes(x).flatten(2).transpose(1, 2).float(), boxes, points

    def losses(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        logits, boxes, points = self.predict(images)
        centres = (targets.boxes[..., :2] + targets.boxes[..., 2:]) / 2
        distances = (points[None, :, None] - centres[:, None]).abs().amax(3)
        distance, nearest = distances.masked_fill(~targets.valid[:, None], 1e6).min(2)
        positive = distance < 6
        labels = ops.take(targets.labels, nearest) * positive
        errors = (boxes - ops.take(targets.boxes, nearest)).abs().mean(2) / 8
        return {
            "class": ops.focal_loss(logits, labels, 0.25, 2.0) / positive.sum().clamp(min=1),
            "box": ops.masked_mean(errors, positive),
        }

    def detect(self, images: Images) -> Detections:
        logits, boxes, points = self.predict(images)
        scores, classes = logits.sigmoid().max(2)
        finite = logits.sum().isfinite() & boxes.sum().isfinite()
        fields = {"point": points.expand(boxes.size(0), -1, -1)}
        boxes = ops.clip_boxes(boxes, images.sizes)
        return self.selector(Candidates(boxes, scores, classes + 1, finite, fields))


@registry.INSTANCE_HEADS.register("size")
class SizeHead(InstanceHead):
    def __init__(self, cfg, in_channels):
        super().__init__()
        self.pooler = Pooler(2, cfg.MODEL.ROI_BOX_HEAD.POOLER_SCALES, 2)
        self.fc, self.weight = nn.Linear(4 * in_channels, 2), cfg.MODEL.SIZE_HEAD.WEIGHT

    def predict(self, features: list[Tensor], rois: Rois) -> Tensor:
        return self.fc(self.pooler(features, rois).flatten(1)).float()

    def losses(self, features: list[Tensor], rois: Rois, targets: RoiTargets) -> dict[str, Tensor]:
        wanted = targets.fields["size"] * targets.fields["zoom"][:, None]
        errors = (self.predict(features, rois) - wanted).abs().mean(1)
        return {"loss_size": self.weight * ops.masked_mean(errors, rois.valid)}

    def forward(self, features: list[Tensor], rois: Rois, labels: Tensor) -> dict[str, Tensor]:
        return {"size": self.predict(features, rois)}


@registry.BOX_HEADS.register("Regularised")
class RegularisedBoxHead(BoxHead):
    def extra_losses(
        self, x: Tensor, rois: Rois, positive: Tensor, targets: RoiTargets
    ) -> dict[str, Tensor]:
        return {"loss_activity": 0.01 * ops.masked_mean(x.float().mean(1), rois.valid)}


def add_sizes(data):
    for row in data["images"]:
        row["zoom"] = 2
    for row in data["annotations"]:
        row["attributes"] = {"size": [0.25, 0.5]}
