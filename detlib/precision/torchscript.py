"""The whole model scripted, for training and inference."""

import contextlib
from collections.abc import Iterator

from torch.optim import Optimizer

from detlib.precision.base import Model, Strategy
from detlib.precision.half import Half
from detlib.precision.registry import register
from detlib.utils import torchscript


@register("torchscript")
class TorchScript(Strategy):
    """The scripted module shares the model's parameters.

    A model may define `adapt_scripted(scripted)` to put Python conveniences back around it.
    """

    compilable = False

    def check(self) -> None:
        torchscript.require()

    def prepare(self, model: Model, optimizer: Optimizer | None = None) -> Model:
        scripted = torchscript.script(super().prepare(model, optimizer))
        if adapt := getattr(model, "adapt_scripted", None):
            adapt(scripted)
        self.serve(scripted)
        return scripted

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        with super().autocast(), torchscript.without_optimising():
            yield


@register("torchscript_half")
class TorchScriptHalf(TorchScript, Half):
    pass
