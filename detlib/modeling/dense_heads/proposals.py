"""From the RPN's outputs to a fixed number of proposals."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.dense_heads.outputs import AnchorOutputs, best_of_each_level


class Proposals(NamedTuple):
    """Each image's proposals, best first, then padding."""

    boxes: Tensor  # [B, P, 4]
    logits: Tensor  # [B, P]
    valid: Tensor  # [B, P]
    finite: Tensor  # []


class ProposalSelector(nn.Module):
    """Top scores and NMS within each level, then the best of all levels.

    Each limit is a pair: its value in training, then in testing.
    """

    stage = "proposals"

    def __init__(
        self,
        coder: BoxCoder,
        *,
        pre_nms: tuple[int, int],
        post_nms: tuple[int, int],
        across_levels: tuple[int, int],
        nms_threshold: float,
        min_size: int,
        shared_by_pairs: bool,
        continuous: bool = False,
    ) -> None:
        super().__init__()
        self.train_limits = (pre_nms[0], post_nms[0], across_levels[0])
        self.test_limits = (pre_nms[1], post_nms[1], across_levels[1])
        self.nms_threshold, self.continuous = nms_threshold, continuous
        self.min_size = max(float(min_size), 0.001 if continuous else 0.0)
        self.shared_by_pairs = shared_by_pairs
        self.coder = coder

    def forward(self, outputs: AnchorOutputs, sizes: Tensor) -> Proposals:
        pre_nms, post_nms, limit = self.train_limits if self.training else self.test_limits
        batch, levels = sizes.size(0), len(outputs.logits)
        scores, _, deltas, anchors, finite = best_of_each_level(outputs, pre_nms, 1)
        boxes = ops.clip_boxes(self.coder.decode(deltas, anchors), sizes, self.continuous)
        valid = (scores > float("-inf")) & ops.has_extent(boxes, self.min_size)

        boxes, scores = boxes.view(-1, pre_nms, 4), scores.view(-1, pre_nms)
        post_nms = min(pre_nms, post_nms)
        kept = ops.batched_nms(boxes, valid.view(-1, pre_nms), self.nms_threshold, post_nms)
        index = kept.clamp(min=0)
        scores = torch.where(kept >= 0, ops.take(scores, index), float("-inf")).view(batch, -1)
        boxes = ops.take(boxes, index).view(batch, -1, 4)
        if levels > 1:
            scores, index = scores.topk(min(limit, levels * post_nms), dim=1)
            boxes = ops.take(boxes, index)
        valid = scores > float("-inf")
        if levels > 1 and self.training and self.shared_by_pairs:
            valid = valid & _best_of_each_pair(scores, limit)
        return Proposals(torch.where(valid[..., None], boxes, 0.0), scores, valid, finite)


def _best_of_each_pair(scores: Tensor, limit: int) -> Tensor:
    """Upstream limits a process's whole batch, and its recipes put two images on each."""
    batch, count = scores.shape
    pairs = F.pad(scores, [0, 0, 0, batch % 2], value=float("-inf")).view(-1, 2 * count)
    best = pairs.topk(min(limit, 2 * count), dim=1, sorted=False)[1]
    return torch.zeros_like(pairs).scatter_(1, best, 1.0).view(-1, count)[:batch] > 0
