"""Letting a run finish its step, and save, when it is told to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from detlib.data.workers import workers_outlasting_signals


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect a first SIGTERM or Ctrl-C in the list yielded; a second has its usual effect."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    owner = os.getpid()

    def note(number: int, _: Any) -> None:
        if os.getpid() == owner:
            received.append(number)
            signal.signal(number, previous[signal.Signals(number)])

    for number in previous:
        signal.signal(number, note)
    try:
        with workers_outlasting_signals():
            yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
