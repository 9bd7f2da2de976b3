"""Pure float16."""

import torch
from torch import Tensor

from detlib.precision.half_weights import HalfWeights
from detlib.precision.registry import register

# A remainder is at most 2^-11 of its weight. Scaled up by that, it keeps clear of underflow.
_REMAINDER_SCALE = 2.0**11


@register("half")
class Half(HalfWeights):
    """No master copy. What rounding takes from an update is carried, in float16, to the next."""

    def _keep(self, flat: Tensor) -> None:
        # Splitting a second time settles ties. The two parts then follow from their sum alone,
        # which is all that a checkpoint holds, and a skipped step changes neither.
        rounded, remainder = _split(flat)
        rounded, remainder = _split(rounded.float().add_(remainder, alpha=1 / _REMAINDER_SCALE))
        if not hasattr(self, "_remainder"):
            self._remainder = torch.empty_like(remainder)
        self._remainder.copy_(remainder)
        torch._foreach_copy_([weight.data for weight in self._weights], self._layout.views(rounded))

    def _recall(self) -> Tensor:
        flat = self._layout.zeros(torch.float32, self.device)
        torch._foreach_copy_(self._layout.views(flat), [weight.data for weight in self._weights])
        return flat.add_(self._remainder, alpha=1 / _REMAINDER_SCALE)


def _split(values: Tensor) -> tuple[Tensor, Tensor]:
    rounded = values.half()
    return rounded, (values - rounded).mul_(_REMAINDER_SCALE).half()
