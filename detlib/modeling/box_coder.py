"""Box regression targets, their loss, and their inverse."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.layers import Float32Buffers


class BoxCoder(Float32Buffers):
    weights: Tensor

    def __init__(self, weights: Sequence[float], beta: float) -> None:
        super().__init__()
        self.beta = beta
        self.register_buffer("weights", torch.tensor(weights).float(), persistent=False)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        return ops.decode_boxes(deltas, references, self.weights)

    def loss(self, deltas: Tensor, references: Tensor, objects: Tensor, positive: Tensor) -> Tensor:
        """Smooth L1 between `deltas` and the true ones, summed over the `positive` rows."""
        positive = positive[..., None]
        # Other rows may hold no box at all, and a NaN target would reach the gradient.
        wanted = torch.where(positive, ops.encode_boxes(objects, references, self.weights), 0.0)
        errors = F.smooth_l1_loss(deltas.float(), wanted, reduction="none", beta=self.beta)
        return ops.masked_sum(errors, positive)
