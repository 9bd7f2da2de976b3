"""Several processes under `torchrun`. With one process, every function here does nothing."""

import contextlib
import datetime
import importlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from detlib.errors import DetlibError, Interrupted
from detlib.utils.network import choose_host_interface

# How long ranks wait on the host for one that is saving or scoring. A rank that dies closes its
# connections, which ends the wait at once.
_PATIENCE = datetime.timedelta(hours=24)

# The host group of each job. Only torch may keep a group alive: its threads end when it is freed,
# and one that is still letting go of a tensor while Python exits aborts the process.
_host_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def is_active() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if is_active() else 0


def get_world_size() -> int:
    return dist.get_world_size() if is_active() else 1


def is_main_process() -> bool:
    return get_rank() == 0


@contextlib.contextmanager
def launched(device: torch.device) -> Iterator[None]:
    """Join the job that the launcher's environment describes, unless the caller already has."""
    if is_active() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield
        return
    choose_host_interface()
    # This module's default arguments hold on to the job's group for good, if there is one when it
    # is imported. Building an optimizer imports it.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        local = int(os.environ.get("LOCAL_RANK", 0))
        if device.index not in (None, local):
            raise DetlibError(
                "Under torchrun each process picks its own GPU: set MODEL.DEVICE cuda."
            )
        if local >= torch.cuda.device_count():
            raise DetlibError(
                f"Process {local} of this machine has no GPU: torch sees "
                f"{torch.cuda.device_count()}. Lower --nproc-per-node."
            )
        torch.cuda.set_device(local)
        dist.init_process_group("nccl", device_id=torch.device("cuda", local))
    else:
        dist.init_process_group("gloo")
    synchronize()
    # After an error, leaving the job would wait for ranks that are stuck. A signal stops them all.
    try:
        yield
    except Interrupted:
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _host_group() -> Any:
    """Messages on it take no GPU memory, and waiting on it never trips NCCL's watchdog."""
    world = dist.group.WORLD
    if world not in _host_groups:
        choose_host_interface()
        _host_groups[world] = weakref.ref(dist.new_group(backend="gloo", timeout=_PATIENCE))
    return _host_groups[world]()


def synchronize() -> None:
    if is_active():
        dist.barrier(_host_group())


def any_rank(flag: bool) -> bool:
    if not is_active():
        return flag
    votes = torch.tensor(int(flag))
    dist.all_reduce(votes, group=_host_group())
    return bool(votes)


def all_gather(value: Any) -> list[Any]:
    """Every rank's small, picklable `value`."""
    values = [value] * get_world_size()
    if is_active():
        dist.all_gather_object(values, value, _host_group())
    return values


def gather(value: Any) -> list[Any]:
    """Every rank's `value` on the main process; an empty list on the others."""
    values = [value] * get_world_size() if is_main_process() else []
    if is_active():
        dist.gather_object(value, values or None, 0, _host_group())
    return values


def copy_from_main(tensors: Iterable[torch.Tensor]) -> None:
    """Give every process the main one's values."""
    if not is_active():
        return
    # A process may still be checking its data, for longer than NCCL's watchdog would wait.
    synchronize()
    for tensor in tensors:
        copy = tensor.contiguous()
        dist.broadcast(copy, 0)
        tensor.copy_(copy)


def shard() -> tuple[int, int]:
    return get_rank(), get_world_size()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _Sum.forward(ctx, grad)


def sum_with_gradient(values: torch.Tensor) -> torch.Tensor:
    """The sum over all processes, through which each gets the gradient of all their losses."""
    return _Sum.apply(values)
