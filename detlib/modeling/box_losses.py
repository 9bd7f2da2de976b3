"""How far a predicted box is from its object."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib.modeling.registry import BOX_LOSSES


class BoxLoss(nn.Module):
    """Maps predicted and true [..., 4] values to errors, [..., 4] or [..., 1].

    The values are regression deltas or, if `on_boxes`, continuous x1, y1, x2, y2.
    """

    def __init__(self, beta: float, on_boxes: bool = False) -> None:
        super().__init__()
        self.beta, self.on_boxes = beta, on_boxes


@BOX_LOSSES.register("smooth_l1")
class SmoothL1(BoxLoss):
    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return F.smooth_l1_loss(predicted, wanted, reduction="none", beta=self.beta)


@BOX_LOSSES.register("l1")
class L1(BoxLoss):
    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return (predicted - wanted).abs()


@BOX_LOSSES.register("giou")
class GeneralizedIou(BoxLoss):
    """torchvision's function for it picks rows by a mask, which would wait for the host."""

    def __init__(self, beta: float) -> None:
        super().__init__(beta, on_boxes=True)

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        lower, upper = torch.minimum(predicted, wanted), torch.maximum(predicted, wanted)
        overlap = _area((lower[..., 2:] - upper[..., :2]).clamp(min=0))
        enclosing = _area(upper[..., 2:] - lower[..., :2])
        union = _area(predicted[..., 2:] - predicted[..., :2]) - overlap
        union = union + _area(wanted[..., 2:] - wanted[..., :2])
        return 1 - overlap / (union + 1e-7) + (enclosing - union) / (enclosing + 1e-7)


def _area(sides: Tensor) -> Tensor:
    return sides[..., :1] * sides[..., 1:]
