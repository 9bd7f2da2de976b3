"""The one switch between an op's reference and its kernel."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_OLDEST_CAPABILITY = (8, 0)  # the oldest that Triton supports
_forced: bool | None = None


@contextlib.contextmanager
def force_kernels(enabled: bool) -> Iterator[None]:
    """Run every op's reference (False) or its kernel (True), whatever the device.

    Kernels run on a CPU only under `TRITON_INTERPRET=1`.
    """
    global _forced
    previous, _forced = _forced, enabled
    try:
        yield
    finally:
        _forced = previous


def kernels_run_on(device: torch.device) -> bool:
    """Whether ops on this device take their kernels, and so never wait for the host."""
    if _forced is not None:
        return _forced
    return device.type == "cuda" and _kernels_work(device)


@functools.cache
def _kernels_work(device: torch.device) -> bool:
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
            torch.cuda.get_device_name(device),
            error,
        )
        return False
    return True


# An operator, so that a scripted model decides when it runs and export can find the decision.
torch.library.define("detlib::use_kernel", "(Tensor x) -> bool")
torch.library.impl(
    "detlib::use_kernel", "CompositeImplicitAutograd", lambda x: kernels_run_on(x.device)
)


def use_kernel(x: Tensor) -> bool:
    """`kernels_run_on` for the device of `x`, callable from TorchScript."""
    if torch.jit.is_scripting():
        return torch.ops.detlib.use_kernel(x)
    else:
        return kernels_run_on(x.device)
