"""8-bit convolutions on a CPU, for inference."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from detlib.errors import DetlibError
from detlib.precision.base import Model, Strategy
from detlib.precision.registry import register
from detlib.utils.devices import cpu_has_bfloat16, onednn_dtypes


@register("int8")
class Int8(Strategy):
    """All else runs in bfloat16 where the processor has it. The weights stay float32 on disk.

    The model must have a `quantise` method. Its scales come from `calibrating`, or from a state.
    """

    backend = "onednn"
    dtype = torch.int8
    trains = compilable = capturable = False

    def check(self) -> None:
        if self.device.type != "cpu" or not onednn_dtypes():
            raise DetlibError(
                "DTYPE int8 runs only on an x86 processor with AVX2. Set MODEL.DEVICE cpu on such "
                "a machine, or choose another DTYPE, which the same checkpoint also works with."
            )

    def prepare(self, model: Model, optimizer: Optimizer | None = None) -> Model:
        if optimizer is not None:
            self.check_trains()
        quantise = getattr(model, "quantise", None)
        if quantise is None:
            raise DetlibError("DTYPE int8 works only on detlib's detectors.")
        self.layers: dict[str, Any] = quantise()
        return super().prepare(model)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        with torch.autocast("cpu", torch.bfloat16, cpu_has_bfloat16(), cache_enabled=False):
            yield

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        for layer in self.layers.values():
            layer.ranges, layer.observing = {}, True
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer.observing = False

    def state_dict(self) -> dict[str, Any]:
        ranges = {name: layer.ranges for name, layer in self.layers.items() if layer.ranges}
        return super().state_dict() | {"ranges": ranges}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "ranges" not in state:
            raise DetlibError(
                "DTYPE int8 needs scales, and these weights have none. Make a checkpoint that has: "
                "detlib calibrate --ckpt WEIGHTS --output model_int8.pth"
            )
        for name, layer in self.layers.items():
            layer.ranges = dict(state["ranges"].get(name, {}))
