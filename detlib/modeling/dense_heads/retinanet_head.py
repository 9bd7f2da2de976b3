"""RetinaNet's head: anchors classified and refined in one stage."""

import math

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.dense_heads.anchors import AnchorGenerator
from detlib.modeling.dense_heads.outputs import AnchorOutputs, anchor_outputs, best_of_each_level
from detlib.modeling.fusion import ConvStack, Fusing, is_untouched
from detlib.modeling.layers import Conv2d, initialise
from detlib.modeling.sampler import Matcher
from detlib.modeling.selection import Candidates
from detlib.structures import Targets


class RetinaNetLayers(Fusing):
    def __init__(self, channels: int, anchors: int, classes: int, depth: int, prior: float) -> None:
        super().__init__()
        self.cls_tower, self.bbox_tower = ConvStack(), ConvStack()
        for tower in (self.cls_tower, self.bbox_tower):
            for _ in range(depth):
                tower.append(initialise(Conv2d(channels, channels, 3, padding=1), 0.01))
                tower.append(nn.ReLU())
        self.cls_logits = initialise(Conv2d(channels, anchors * classes, 3, padding=1), 0.01)
        self.bbox_pred = initialise(Conv2d(channels, anchors * 4, 3, padding=1), 0.01)
        nn.init.constant_(self.cls_logits.bias, math.log(prior / (1 - prior)))

    def can_fuse(self) -> bool:
        return is_untouched(self.cls_logits, Conv2d)

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, deltas = [], []
        for feature in features:
            x = self.cls_tower(feature)
            if self.fused:  # torch is slow to add a bias, and this is the largest tensor.
                x, bias = self.cls_logits.leaving_bias(x)
                logits.append(ops.add_upsampled(x, bias, None))
            else:
                logits.append(self.cls_logits(x))
            deltas.append(self.bbox_pred(self.bbox_tower(feature)))
        return logits, deltas


class RetinaNetHead(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        net = cfg.MODEL.RETINANET
        scales = [net.OCTAVE ** (i / net.SCALES_PER_OCTAVE) for i in range(net.SCALES_PER_OCTAVE)]
        sizes = [[size * scale for scale in scales] for size in net.ANCHOR_SIZES]
        self.anchor_generator = AnchorGenerator(sizes, net.ASPECT_RATIOS, net.ANCHOR_STRIDES)
        self.classes = net.NUM_CLASSES - 1
        self.head = RetinaNetLayers(
            in_channels, self.anchor_generator.per_cell, self.classes, net.NUM_CONVS, net.PRIOR_PROB
        )
        self.coder = BoxCoder.from_config(net, (10, 10, 5, 5))
        self.matcher = Matcher(net.FG_IOU_THRESHOLD, net.BG_IOU_THRESHOLD, low_quality=True)
        self.alpha, self.gamma = net.LOSS_ALPHA, net.LOSS_GAMMA
        self.box_divisor, self.pre_nms = net.BBOX_REG_WEIGHT, net.PRE_NMS_TOP_N

    def forward(self, features: list[Tensor]) -> AnchorOutputs:
        logits, deltas = self.head(features)
        return anchor_outputs(logits, deltas, self.anchor_generator(features))

    def losses(
        self, features: list[Tensor], outputs: AnchorOutputs, sizes: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        batch = sizes.size(0)
        anchors = torch.cat(outputs.anchors).expand(batch, -1, -1)
        matches = self.matcher(anchors, targets)
        positive, objects = matches >= 0, matches.clamp(min=0)
        labels = torch.where(positive, ops.take(targets.labels, objects), matches + 1)
        # Level by level, because joining the logits would copy the step's largest tensor.
        errors = []
        for level, own in enumerate(labels.split([x.size(0) for x in outputs.anchors], 1)):
            logits = outputs.logits[level].reshape(-1, self.classes)
            errors.append(ops.focal_loss(logits, own, self.alpha, self.gamma))
        deltas, boxes = torch.cat(outputs.deltas, 1), ops.take(targets.boxes, objects)
        count = positive.sum()
        box_loss = self.coder.loss(deltas, anchors, boxes, positive)
        return {
            "loss_retina_cls": torch.stack(errors).sum() / (count + batch),
            "loss_retina_reg": box_loss / (count * self.box_divisor).clamp(min=1),
        }

    def candidates(self, outputs: AnchorOutputs, sizes: Tensor) -> Candidates:
        logits, classes, deltas, anchors, finite = best_of_each_level(
            outputs, self.pre_nms, self.classes
        )
        boxes = ops.clip_boxes(self.coder.decode(deltas, anchors), sizes)
        return Candidates(boxes, logits.sigmoid(), classes + 1, finite)
