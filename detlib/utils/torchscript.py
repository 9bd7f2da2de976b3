"""The one way to TorchScript's compiler and files.

torch 2.16 took `script`, `freeze`, `save` and `load` out of `torch.jit`. The modules that define
them are the same in every supported version, so they are taken from there.
"""

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any

import torch
from torch import nn

from detlib.errors import DetlibError

_HOMES = {
    "script": "torch.jit._script",
    "freeze": "torch.jit._freeze",
    "save": "torch.jit._serialization",
    "load": "torch.jit._serialization",
    "optimized_execution": "torch.jit._fuser",
}


def _function(name: str) -> Any:
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except (ImportError, AttributeError) as error:
        raise DetlibError(
            f"torch {torch.__version__} has no TorchScript. Choose another DTYPE or export "
            "format (torchscript computes as float32 does, and torchscript_half as half), or "
            "install torch 2.16 or earlier."
        ) from error


def require() -> None:
    """Raise a DetlibError now if this torch has no TorchScript."""
    for name in _HOMES:
        _function(name)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Whoever asks for TorchScript can do nothing about torch's notice on every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is (deprecated|not supported)")
        yield


def script(model: nn.Module) -> Any:
    compile_module = _function("script")
    try:
        with _quietly():
            return compile_module(model)
    except (RuntimeError, torch.jit.frontend.FrontendError, OSError) as error:
        raise DetlibError(
            f"TorchScript cannot compile this model:\n{str(error).strip()}"
        ) from error


def freeze(scripted: Any, kept_attributes: Sequence[str]) -> Any:
    with _quietly():
        return _function("freeze")(scripted, list(kept_attributes), optimize_numerics=False)


def save(scripted: Any, file: IO[bytes], extra_files: dict[str, str]) -> None:
    with _quietly():
        _function("save")(scripted, file, extra_files)


def load(
    file: str | IO[bytes], device: str | torch.device, extra_files: dict[str, Any] | None = None
) -> Any:
    with _quietly():
        return _function("load")(file, device, extra_files)


def without_optimising() -> contextlib.AbstractContextManager[None]:
    """The optimising executor stalls to recompile for new shapes."""
    return _function("optimized_execution")(False)
