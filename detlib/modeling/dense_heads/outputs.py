"""What a dense head says about every anchor."""

from typing import NamedTuple

import torch
from torch import Tensor

from detlib import ops
from detlib.modeling.selection import all_finite


class AnchorOutputs(NamedTuple):
    """By level, for N anchors and C classes (1 for an RPN)."""

    logits: list[Tensor]  # [B, N * C]
    deltas: list[Tensor]  # [B, N, 4]
    anchors: list[Tensor]  # [N, 4]


def anchor_outputs(
    logits: list[Tensor], deltas: list[Tensor], anchors: list[Tensor]
) -> AnchorOutputs:
    """From a head's [B, A * C, H, W] and [B, A * 4, H, W] maps."""
    return AnchorOutputs(
        [x.permute(0, 2, 3, 1).flatten(1) for x in logits],
        [x.permute(0, 2, 3, 1).reshape(x.size(0), -1, 4) for x in deltas],
        anchors,
    )


def best_of_each_level(
    outputs: AnchorOutputs, count: int, classes: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The top `count` (anchor, class) pairs of each level, side by side, without gradients.

    Returns their logits (-inf in the padding), classes, deltas and anchors, and whether the
    head's outputs are finite.
    """
    logits, indices, deltas, anchors = [], [], [], []
    for level in range(len(outputs.logits)):
        best, index = ops.top_scores(outputs.logits[level].detach(), count)
        anchor = index if classes == 1 else torch.div(index, classes, rounding_mode="trunc")
        logits.append(best)
        indices.append(index)
        deltas.append(ops.take(outputs.deltas[level].detach(), anchor))
        anchors.append(ops.take(outputs.anchors[level].expand(best.size(0), -1, -1), anchor))
    scores, moves = torch.cat(logits, 1).float(), torch.cat(deltas, 1)
    # NaN sorts first, so the best of each level shows whether any is broken.
    finite = all_finite(scores[:, ::count]) & all_finite(moves)
    return scores, torch.cat(indices, 1) % classes, moves, torch.cat(anchors, 1), finite
