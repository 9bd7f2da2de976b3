"""Box regression targets, their loss, and their inverse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detlib import ops
from detlib.config import Config
from detlib.modeling import box_losses  # noqa: F401  (registers the built-in losses)
from detlib.modeling.layers import Float32Buffers
from detlib.modeling.registry import BOX_LOSSES


class BoxCoder(Float32Buffers):
    """Between boxes and the deltas that make them from reference boxes, all [..., 4]."""

    weights: Tensor

    def __init__(
        self, weights: Sequence[float], beta: float = 1.0, loss: str = "smooth_l1"
    ) -> None:
        super().__init__()
        self.error = BOX_LOSSES[loss](beta)
        self.register_buffer("weights", torch.tensor(weights).float(), persistent=False)

    @classmethod
    def from_config(cls, section: Config, weights: Sequence[float]) -> "BoxCoder":
        return cls(weights, section.BBOX_REG_BETA, section.BBOX_REG_LOSS)

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        return ops.encode_boxes(boxes, references, self.weights)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        return ops.decode_boxes(deltas, references, self.weights)

    def loss(self, deltas: Tensor, references: Tensor, objects: Tensor, positive: Tensor) -> Tensor:
        """The errors of `deltas`, summed over the `positive` rows."""
        return self.errors(deltas, references, objects, positive).sum()

    def errors(
        self, deltas: Tensor, references: Tensor, objects: Tensor, positive: Tensor
    ) -> Tensor:
        """[..., 4] or [..., 1], and zero in the rows that are not `positive`."""
        positive = positive[..., None]
        if self.error.on_boxes:
            predicted = ops.to_continuous(self.decode(deltas, references))
            wanted = ops.to_continuous(objects)
        else:
            predicted, wanted = deltas.float(), self.encode(objects, references)
        # Other rows may hold no box at all, and a NaN target would reach the gradient.
        wanted = torch.where(positive, wanted, 0.0)
        return torch.where(positive, self.error(predicted, wanted), 0.0)
