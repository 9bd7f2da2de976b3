"""The one switch between an op's reference and its kernel."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from detlib.utils.devices import gpu_index

logger = logging.getLogger(__name__)

_OLDEST_CAPABILITY = (8, 0)  # Triton supports none older.
# The references of these ops wait for the host, which no CUDA graph can do.
_WAITING_REFERENCES = frozenset({"batched_nms", "match_boxes", "rasterize", "roi_align"})


class _Forced(threading.local):
    choice: bool | None = None


_forced = _Forced()
_first_use = threading.Lock()
# For each GPU, the ops whose kernels failed their check; None if no kernel can run there.
_failed: dict[int, frozenset[str] | None] = {}


@contextlib.contextmanager
def force_kernels(enabled: bool) -> Iterator[None]:
    """In this thread, run every op's reference (False) or its kernel (True) on any device.

    Kernels run on a CPU only under `TRITON_INTERPRET=1`.
    """
    previous, _forced.choice = _forced.choice, enabled
    try:
        yield
    finally:
        _forced.choice = previous


def kernels_run_on(device: torch.device, op: str = "") -> bool:
    """Whether `op` takes its kernel on this device. With no `op`, whether ops in general do."""
    if _forced.choice is not None:
        return _forced.choice
    if device.type != "cuda":
        return False
    index = gpu_index(device)
    if index not in _failed:
        # A new thread has none of the caller's state, such as autocast or a memory pool.
        with _first_use, ThreadPoolExecutor(1) as thread:
            if index not in _failed:
                _failed[index] = thread.submit(_check, torch.device("cuda", index)).result()
    failed = _failed[index]
    return failed is not None and op not in failed


def never_wait_on(device: torch.device) -> bool:
    """Whether no op waits for the host on this device."""
    return all(kernels_run_on(device, op) for op in _WAITING_REFERENCES)


def _check(device: torch.device) -> frozenset[str] | None:
    card = torch.cuda.get_device_name(device)
    try:
        if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
            raise RuntimeError("they need an NVIDIA card of compute capability 8.0 or more")
        # Importing is not proof: Triton builds its launcher with a C compiler on first use.
        from detlib.ops.kernels import launch

        launch.try_launch(device)
    except Exception as error:
        logger.warning(
            "The Triton kernels cannot run on %s (%s). The slower reference ops run instead, "
            "without CUDA graphs.",
            card,
            error,
        )
        return None
    from detlib.ops.first_use import failing_kernels

    failures = failing_kernels(device)
    for op, cause in failures.items():
        logger.warning(
            "On %s, the kernel of %s %s. Its slower reference runs instead%s.",
            card,
            op,
            cause,
            ", without CUDA graphs" if op in _WAITING_REFERENCES else "",
        )
    return frozenset(failures)


# It is an operator so that a scripted model decides when it runs, and export can find the decision.
torch.library.define("detlib::use_kernel", "(Tensor x, str op) -> bool")


def _decide(x: Tensor, op: str) -> bool:
    if torch.compiler.is_compiling():  # A compiler does best with references, which it can fuse.
        return False
    if op == "tuned":
        return _forced.choice is None
    return kernels_run_on(x.device, op)


torch.library.impl("detlib::use_kernel", "CompositeImplicitAutograd", _decide)


def use_kernel(x: Tensor, op: str = "") -> bool:
    """`kernels_run_on` for the device of `x`, callable from TorchScript."""
    if torch.jit.is_scripting():
        return torch.ops.detlib.use_kernel(x, op)
    else:
        return _decide(x, op)


def use_tuned(x: Tensor) -> bool:
    """Whether an op with no Triton kernel here may take a quick form that no export can hold."""
    return use_kernel(x, "tuned")
