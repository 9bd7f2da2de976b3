"""apex's two recipes, on plain torch wherever NVIDIA's own `apex.amp` cannot run them."""

import torch
from torch import Tensor

from detlib.precision import apex_backend
from detlib.precision.amp import Float16
from detlib.precision.base import Strategy
from detlib.precision.half_weights import HalfWeights
from detlib.precision.registry import register


@register("apex_O1")
class ApexO1(Float16):
    """float32 weights, casts for each op and a dynamic loss scale: what autocast descends from."""

    @classmethod
    def create(cls, device: torch.device) -> Strategy:
        return apex_backend.O1(device) if apex_backend.is_available(device) else cls(device)


@register("apex_O2")
class ApexO2(HalfWeights):
    """float16 weights but for batch norms, with float32 masters and a dynamic loss scale."""

    spare_norms = True

    @classmethod
    def create(cls, device: torch.device) -> Strategy:
        return apex_backend.O2(device) if apex_backend.is_available(device) else cls(device)

    def _keep(self, flat: Tensor) -> None:
        self._masters = flat
        torch._foreach_copy_([weight.data for weight in self._weights], self._layout.views(flat))

    def _recall(self) -> Tensor:
        return self._masters
