"""The region proposal network."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.dense_heads import rpn_layers  # noqa: F401  (registers the built-in head)
from detlib.modeling.dense_heads.anchors import AnchorGenerator
from detlib.modeling.dense_heads.outputs import AnchorOutputs, anchor_outputs
from detlib.modeling.dense_heads.proposals import Proposals, ProposalSelector
from detlib.modeling.fusion import Fusing, has_shortcut
from detlib.modeling.registry import PROPOSAL_HEADS, RPN_HEADS
from detlib.modeling.sampler import Sampler
from detlib.modeling.selection import Candidates
from detlib.structures import Targets


@PROPOSAL_HEADS.register("RPN")
class RPN(Fusing):
    stage = "proposals"

    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        rpn, conventions = cfg.MODEL.RPN, conventions_of(cfg)
        self.anchor_generator = AnchorGenerator(
            rpn.ANCHOR_SIZES, rpn.ASPECT_RATIOS, rpn.ANCHOR_STRIDE, conventions
        )
        self.head: Any = RPN_HEADS[rpn.RPN_HEAD](cfg, in_channels, self.anchor_generator.per_cell)
        self.selector = ProposalSelector(
            BoxCoder.from_config(rpn, (1, 1, 1, 1)),
            pre_nms=(rpn.PRE_NMS_TOP_N_TRAIN, rpn.PRE_NMS_TOP_N_TEST),
            post_nms=(rpn.POST_NMS_TOP_N_TRAIN, rpn.POST_NMS_TOP_N_TEST),
            across_levels=(rpn.FPN_POST_NMS_TOP_N_TRAIN, rpn.FPN_POST_NMS_TOP_N_TEST),
            nms_threshold=rpn.NMS_THRESH,
            min_size=rpn.MIN_SIZE,
            shared_by_pairs=rpn.FPN_POST_NMS_PER_BATCH,
            continuous=conventions.continuous,
        )
        self.sampler = Sampler.from_config(rpn, low_quality=True)
        self.sampler.matcher.continuous = conventions.continuous
        self.divides_by_quota = conventions.rpn_divides_by_quota
        self.straddle = rpn.STRADDLE_THRESH

    def can_fuse(self) -> bool:
        """Whether the head may be trained on patches around the sampled anchors."""
        return (
            has_shortcut(self.head, "forward_patches") and getattr(self.head, "first", None) is None
        )

    def forward(self, features: list[Tensor]) -> AnchorOutputs:
        if self._is_sparse(features):
            with torch.no_grad():
                logits, deltas = self.head(features)
        else:
            logits, deltas = self.head(features)
        return anchor_outputs(logits, deltas, self.anchor_generator(features))

    def propose(self, outputs: AnchorOutputs, sizes: Tensor) -> Proposals:
        return self.selector(outputs, sizes)

    def candidates(self, outputs: AnchorOutputs, sizes: Tensor) -> Candidates:
        """The proposals as objects of one class."""
        boxes, logits, valid, finite = self.propose(outputs, sizes)
        return Candidates(boxes, logits.sigmoid(), valid.long(), finite)

    def losses(
        self, features: list[Tensor], outputs: AnchorOutputs, sizes: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        anchors = torch.cat(outputs.anchors)
        usable = self._inside(anchors, sizes)
        samples = self.sampler(anchors.expand(sizes.size(0), -1, -1), usable, targets)
        logits, deltas = self._at_anchors(features, outputs, samples.chosen)
        errors = F.binary_cross_entropy_with_logits(
            logits.float(), samples.positive.float(), reduction="none"
        )
        objects = ops.take(targets.boxes, samples.objects)
        box_loss = self.selector.coder.loss(deltas, samples.boxes, objects, samples.positive)
        count = samples.valid.sum().clamp(min=1)
        if self.divides_by_quota:
            count = torch.full_like(count, self.sampler.size * sizes.size(0))
        return {
            "loss_objectness": ops.masked_sum(errors, samples.valid) / count,
            "loss_rpn_box_reg": box_loss / count,
        }

    def _is_sparse(self, features: list[Tensor]) -> bool:
        """Whether to get the gradients from patches: the same ones, for less work."""
        if not (self.training and self.fused):
            return False
        return self.sampler.size < sum([x.size(2) * x.size(3) for x in features])

    def _at_anchors(
        self, features: list[Tensor], outputs: AnchorOutputs, index: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.fused:
            if self._is_sparse(features):
                per_cell = self.anchor_generator.per_cell
                patches = ops.gather_patches(features, index // per_cell)
                logits, deltas = self.head.forward_patches(patches)
                index = (
                    torch.arange(index.size(1), device=index.device) * per_cell + index % per_cell
                )
                deltas = deltas.reshape(index.size(0), -1, 4)
                return ops.take(logits.flatten(1), index), ops.take(deltas, index)
        logits, deltas = torch.cat(outputs.logits, 1), torch.cat(outputs.deltas, 1)
        return ops.take(logits, index), ops.take(deltas, index)

    def _inside(self, anchors: Tensor, sizes: Tensor) -> Tensor:
        if self.straddle < 0:
            return torch.ones([1, 1], dtype=torch.bool, device=anchors.device)
        limits = sizes + self.straddle
        starts_inside = (anchors[:, 0] >= -self.straddle) & (anchors[:, 1] >= -self.straddle)
        return starts_inside & (anchors[:, 2] < limits[:, 1:]) & (anchors[:, 3] < limits[:, :1])
