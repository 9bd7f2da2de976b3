"""Native mixed precision: float32 weights, 16-bit compute."""

import contextlib
from collections.abc import Iterator

import torch

from detlib.errors import DetlibError
from detlib.precision.base import Strategy
from detlib.precision.registry import register


class Amp(Strategy):
    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        # The cast cache would leave stale weights in a CUDA graph.
        with super().autocast(), torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            yield


@register("float16")
class Float16(Amp):
    dtype = torch.float16


@register("bfloat16")
class Bfloat16(Amp):
    dtype = torch.bfloat16

    def check(self) -> None:
        if self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) < (8, 0):
            raise DetlibError(
                f"DTYPE bfloat16 needs a GPU of compute capability 8 or more, and "
                f"{torch.cuda.get_device_name(self.device)} is older. Set DTYPE float16."
            )
