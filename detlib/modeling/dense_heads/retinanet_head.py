"""RetinaNet's head: anchors classified and refined in one stage."""

import math

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.errors import DetlibError
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.dense_heads.anchors import AnchorGenerator
from detlib.modeling.dense_heads.outputs import AnchorOutputs, anchor_outputs, best_of_each_level
from detlib.modeling.fusion import ConvStack, Fusing, is_untouched
from detlib.modeling.layers import Conv2d, Float32Buffers, initialise
from detlib.modeling.norms import MakeNorm, conv_block, group_norm_maker
from detlib.modeling.sampler import Matcher
from detlib.modeling.selection import Candidates
from detlib.structures import Targets


class RetinaNetLayers(Fusing):
    def __init__(
        self,
        channels: int,
        anchors: int,
        classes: int,
        depth: int,
        prior: float,
        norm: MakeNorm | None = None,
    ) -> None:
        super().__init__()
        self.cls_tower, self.bbox_tower = ConvStack(), ConvStack()
        for tower in (self.cls_tower, self.bbox_tower):
            for _ in range(depth):
                block = conv_block(channels, channels, 3, 0.01, norm=norm)
                tower.extend(block if isinstance(block, nn.Sequential) else [block])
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


class RunningCount(Float32Buffers):
    """A moving mean of the positive anchors in a batch, which steadies the losses of small ones."""

    mean: Tensor
    constant_buffers = False

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(100.0))

    def forward(self, count: Tensor) -> Tensor:
        mean = 0.9 * self.mean + 0.1 * count.clamp(min=1)
        if self.training:
            self.mean.copy_(mean)
        return mean


def _anchor_sizes(net: Config, truncated: bool) -> list[list[float]]:
    scales = [net.OCTAVE ** (i / net.SCALES_PER_OCTAVE) for i in range(net.SCALES_PER_OCTAVE)]
    levels = [x if isinstance(x, tuple | list) else [x] for x in net.ANCHOR_SIZES]
    if not all(isinstance(size, int | float) for level in levels for size in level):
        raise DetlibError(f"MODEL.RETINANET.ANCHOR_SIZES must be numbers, not {net.ANCHOR_SIZES}.")
    sizes = [[size * scale for size in level for scale in scales] for level in levels]
    return [[int(size) for size in level] for level in sizes] if truncated else sizes


class RetinaNetHead(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        net, conventions = cfg.MODEL.RETINANET, conventions_of(cfg)
        sizes = _anchor_sizes(net, truncated=conventions.anchors == "rounded")
        self.anchor_generator = AnchorGenerator(
            sizes, net.ASPECT_RATIOS, net.ANCHOR_STRIDES, conventions
        )
        self.classes = net.NUM_CLASSES - 1
        self.head = RetinaNetLayers(
            in_channels,
            self.anchor_generator.per_cell,
            self.classes,
            net.NUM_CONVS,
            net.PRIOR_PROB,
            group_norm_maker(cfg) if net.USE_GN else None,
        )
        self.coder = BoxCoder.from_config(net, net.BBOX_REG_WEIGHTS)
        self.matcher = Matcher(
            net.FG_IOU_THRESHOLD, net.BG_IOU_THRESHOLD, True, conventions.continuous
        )
        self.continuous, self.clips = (
            conventions.continuous,
            not conventions.retinanet_clips_after_nms,
        )
        self.divides_by_image = conventions.retinanet_divisor == "image"
        self.positives = RunningCount() if conventions.retinanet_divisor == "running" else None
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
        deltas, boxes = torch.cat(outputs.deltas, 1), ops.take(targets.boxes, objects)
        by_level = labels.split([x.size(0) for x in outputs.anchors], 1)
        if self.divides_by_image:
            shares = 1 / (batch * positive.sum(1).clamp(min=1))
            class_loss = (self._errors_by_image(outputs.logits, by_level) * shares).sum()
            errors = self.coder.errors(deltas, anchors, boxes, positive).sum([1, 2])
            return {"loss_retina_cls": class_loss, "loss_retina_reg": (errors * shares).sum()}
        # Level by level, because joining the logits would copy the step's largest tensor.
        parts = [self._error(outputs.logits[level], own) for level, own in enumerate(by_level)]
        class_loss, count = torch.stack(parts).sum(), positive.sum()
        box_loss = self.coder.loss(deltas, anchors, boxes, positive)
        if self.positives is not None:
            mean = self.positives(count)
            return {"loss_retina_cls": class_loss / mean, "loss_retina_reg": box_loss / mean}
        return {
            "loss_retina_cls": class_loss / (count + batch),
            "loss_retina_reg": box_loss / (count * self.box_divisor).clamp(min=1),
        }

    def _error(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.focal_loss(logits.reshape(-1, self.classes), labels, self.alpha, self.gamma)

    def _errors_by_image(self, logits: list[Tensor], labels: list[Tensor]) -> Tensor:
        errors = []
        for level, own in enumerate(labels):
            for image, row in enumerate(logits[level].unbind()):
                errors.append(self._error(row, own[image]))
        return torch.stack(errors).view(len(labels), -1).sum(0)

    def candidates(self, outputs: AnchorOutputs, sizes: Tensor) -> Candidates:
        logits, classes, deltas, anchors, finite = best_of_each_level(
            outputs, self.pre_nms, self.classes
        )
        boxes, scores = self.coder.decode(deltas, anchors), logits.sigmoid()
        clipped = ops.clip_boxes(boxes, sizes, self.continuous)
        if self.continuous:
            scores = scores * ops.has_extent(clipped)
        return Candidates(clipped if self.clips else boxes, scores, classes + 1, finite)
