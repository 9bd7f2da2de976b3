"""The whole model scripted, for training and inference."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from detlib.errors import DetlibError
from detlib.precision.base import Strategy
from detlib.precision.half import Half
from detlib.precision.registry import register


@contextlib.contextmanager
def without_jit_deprecation() -> Iterator[None]:
    """Whoever asks for TorchScript can do nothing about torch's notice on every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is (deprecated|not supported)")
        yield


def script(model: nn.Module) -> torch.jit.ScriptModule:
    try:
        with without_jit_deprecation():
            return torch.jit.script(model)
    except (RuntimeError, torch.jit.frontend.FrontendError, OSError) as error:
        raise DetlibError(
            f"TorchScript cannot compile this model:\n{str(error).strip()}"
        ) from error


@register("torchscript")
class TorchScript(Strategy):
    """The scripted module shares the model's parameters.

    A model may define `adapt_scripted(scripted)` to put Python conveniences back around it.
    """

    def prepare(self, model: nn.Module, optimizer: Optimizer | None = None) -> nn.Module:
        scripted = script(super().prepare(model, optimizer))
        if adapt := getattr(model, "adapt_scripted", None):
            adapt(scripted)
        return scripted

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        # The optimising executor stalls to recompile for new shapes. CUDA graphs need none of it.
        with super().autocast(), torch.jit.optimized_execution(False):
            yield


@register("torchscript_half")
class TorchScriptHalf(TorchScript, Half):
    pass
