"""Switching TF32 on or off for a while, without disturbing the program around it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

# For convolutions and for matrix products, where torch keeps `allow_tf32` and `fp32_precision`.
_BACKENDS: list[tuple[Any, Any]] = [
    (torch.backends.cudnn, torch.backends.cudnn.conv),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, torch.backends.cuda.matmul),
]

# The flags belong to the process, and threads leave in any order. The latest request decides,
# and the last to leave puts back what the first one found.
_lock = threading.Lock()
_requests: dict[object, bool] = {}
_found: list[str] = []


def tf32_settings() -> list[str]:
    """Unlike `allow_tf32`, these can be read whichever of torch's two interfaces set them."""
    return [newer.fp32_precision for _, newer in _BACKENDS]


@contextlib.contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    request = object()
    with _lock:
        if not _requests:
            _found[:] = tf32_settings()
        _requests[request] = allowed
        _apply_requests()
    try:
        yield
    finally:
        with _lock:
            del _requests[request]
            _apply_requests()


def _apply_requests() -> None:
    for (older, newer), found in zip(_BACKENDS, _found, strict=True):
        wanted = found
        if _requests and next(reversed(_requests.values())) != (found == "tf32"):
            wanted = "ieee" if found == "tf32" else "tf32"
        if newer.fp32_precision == wanted:
            continue
        # Reading `allow_tf32` raises once it disagrees with `fp32_precision`. Where the program
        # can still read it, both are set, so that it stays readable.
        with contextlib.suppress(RuntimeError):
            if older.allow_tf32 != (wanted == "tf32"):
                older.allow_tf32 = wanted == "tf32"
        if newer.fp32_precision != wanted:
            newer.fp32_precision = wanted
