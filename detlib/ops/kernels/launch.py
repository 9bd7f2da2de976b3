"""Launching a kernel on the device that holds its data."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel`, whose first argument is `output`; an empty grid runs nothing."""
    if all(grid):
        with torch.cuda.device_of(output):
            kernel[grid](output, *args, **options)


@triton.jit
def _write_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def try_launch(device: torch.device) -> None:
    """Raise whatever keeps Triton from running on `device`."""
    launch(_write_one, (1,), torch.empty(1, device=device))
