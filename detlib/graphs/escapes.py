"""Ops that launch their kernels on the default stream, whichever stream is current.

A capture does not record them, so its replays would read stale data.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torchvision
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

_DEFORMABLE = ("torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward")


def escaping_ops() -> tuple[str, ...]:
    return _DEFORMABLE if TorchVersion(torchvision.__version__) < "0.29" else ()


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() not in escaping_ops():
            return func(*args, **(kwargs or {}))
        self.found.append(
            f"{func.name()} cannot be captured before torchvision 0.29, and this is "
            f"{torchvision.__version__}"
        )
        with _on_default_stream(args[0].device):
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _on_default_stream(device: torch.device) -> Iterator[None]:
    """Only there do such an op's kernels run in order with those around them."""
    if device.type != "cuda":
        yield
        return
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(current)
    with torch.cuda.stream(default):
        yield
    current.wait_stream(default)


@contextlib.contextmanager
def watching_for_escapes() -> Iterator[list[str]]:
    """The list yielded gets a reason for each such op that runs."""
    watch = _Watch()
    with watch if escaping_ops() else contextlib.nullcontext():
        yield watch.found
