"""Many tensors in one allocation, so that one kernel or one message covers them all."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 64  # So many elements keep every view aligned for vectorised kernels.


class FlatLayout:
    """Where each of some tensors lies in a flat one. Views keep their memory format."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._like = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        sizes = (-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        self.offsets = [0, *itertools.accumulate(sizes)]

    def zeros(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.zeros(self.offsets[-1], dtype=dtype, device=device)

    def views(self, flat: Tensor) -> list[Tensor]:
        places = zip(self._like, self.offsets, strict=False)
        return [flat.as_strided(like.shape, like.stride(), offset) for like, offset in places]
