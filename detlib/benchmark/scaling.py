"""How much of one process's speed each of several keeps, and where the rest goes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from detlib import distributed
from detlib.benchmark.contender import measure, release_memory
from detlib.benchmark.ours import Ours
from detlib.data.loader import Batch


def measure_scaling(
    make: Callable[[bool], Ours],
    batches: Sequence[Batch],
    device: torch.device,
    alone: float | None,
) -> dict[str, Any]:
    """Every rank calls this. `alone` is the main process's step time while the others slept.

    `make(together)` builds a contender that does or does not sum gradients with the others.
    """
    times = []
    for together in (False, True):
        release_memory(device)
        distributed.synchronize()
        result = measure(make(together), batches, device, "train", in_step=True)
        times.append(max(distributed.all_gather(result["step_ms"])))
    alone, (side_by_side, reducing) = distributed.all_gather(alone)[0], times
    ranks = distributed.get_world_size()
    return {
        "ranks": ranks,
        "images_per_second": 1000 * ranks * len(batches[0].indices) / reducing,
        "efficiency": alone / reducing,
        "alone_ms": alone,
        # This is for the machine's shared parts, and the slowest rank.
        "sharing_ms": side_by_side - alone,
        "reduction_ms": reducing - side_by_side,  # This is what backward does not hide.
        "loss": result["loss"],
    }
