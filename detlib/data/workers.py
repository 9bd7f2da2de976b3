"""The loader's worker processes: how they hand over a batch, and how their death shows."""

import io
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from multiprocessing.reduction import DupFd
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError

_ALIGNMENT = 64


def for_sending(batch: Any) -> Any:
    """torch would put each tensor in a file of its own in /dev/shm.

    Containers have only 64 MiB there, and each file takes a descriptor for as long as it lives.
    """
    if torch.utils.data.get_worker_info() is None or not hasattr(os, "memfd_create"):
        return batch
    return _Parcel(batch)


class _Parcel:
    """Holds a value's tensors in one anonymous memory file, and is unpickled as that value."""

    def __init__(self, value: Any) -> None:
        descriptor, pickled = os.memfd_create("detlib batch"), io.BytesIO()
        with open(descriptor, "wb") as file:
            _Packer(pickled, file).dump(value)
            file.write(bytes(_ALIGNMENT))  # An empty file could not be mapped.
            file.flush()
            self._contents = pickled.getvalue(), DupFd(descriptor), file.tell()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


class _Packer(pickle.Pickler):
    def __init__(self, pickled: io.BytesIO, tensors: io.BufferedWriter) -> None:
        super().__init__(pickled)
        self._tensors = tensors

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return None
        order = value.dim_order()  # In the order of its memory, a channels-last batch stays so.
        dense = value.detach().permute(order).contiguous()
        self._tensors.write(bytes(-self._tensors.tell() % _ALIGNMENT))
        start = self._tensors.tell()
        if dense.numel():
            flat = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
            self._tensors.write(flat.numpy().data)
        return start, dense.nbytes, dense.dtype, dense.shape, order


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, memory: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._memory = memory

    def persistent_load(self, place: Any) -> Tensor:
        start, size, dtype, shape, order = place
        dense = self._memory[start : start + size].view(dtype).view(shape)
        tensor = dense.permute([order.index(axis) for axis in range(len(order))])
        # Labels that a caller keeps must not keep the images' memory too.
        return tensor if 2 * size > len(self._memory) else tensor.clone()


def _unpack(pickled: bytes, handle: Any, size: int) -> Any:
    descriptor = handle.detach()
    try:
        memory = torch.from_file(f"/proc/self/fd/{descriptor}", False, size, dtype=torch.uint8)
    finally:
        os.close(descriptor)
    return _Unpacker(pickled, memory).load()


def started(loader: torch.utils.data.DataLoader[Any]) -> Iterator[Any]:
    """The loader's batches. A worker's death is reported by `next`, and never in mid-step.

    torch would raise from a signal handler, wherever the trainer happens to be.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (loader.num_workers and in_main_thread and hasattr(signal, "SIGCHLD")):
        return iter(loader)
    handler = signal.getsignal(signal.SIGCHLD)
    try:
        return iter(loader)
    except (AttributeError, pickle.PicklingError) as error:
        raise DetlibError(
            f"The dataset and its augmentation cannot be sent to a worker process ({error}). "
            "Define them at the top level of a file, or set DATALOADER.NUM_WORKERS 0."
        ) from error
    finally:
        signal.signal(signal.SIGCHLD, handler)
