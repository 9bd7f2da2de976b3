"""Letting a run finish its step, and save, when it is told to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from detlib.data.workers import workers_outlasting_signals

# Slurm and terminals signal every process, and torchrun then passes its own signal on.
_ECHO_SECONDS = 3.0


@contextlib.contextmanager
def stop_signals(received: list[int]) -> Iterator[None]:
    """Note SIGTERM and Ctrl-C in `received`. A second one, a while later, has its usual effect."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    owner, first = os.getpid(), 0.0

    def note(number: int, _: Any) -> None:
        nonlocal first
        if os.getpid() != owner:
            return
        if not received:
            first = time.monotonic()
            received.append(number)
        elif time.monotonic() - first > _ECHO_SECONDS:
            signal.signal(number, previous[signal.Signals(number)])
            signal.raise_signal(number)

    for number in previous:
        signal.signal(number, note)
    try:
        with workers_outlasting_signals():
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
