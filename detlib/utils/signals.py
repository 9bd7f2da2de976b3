"""Letting a command finish its step, and save, when it is told to stop."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# Slurm and terminals signal every process, and torchrun then passes its own signal on.
_ECHO_SECONDS = 3.0
# A closed terminal, and what schedulers send as a time limit nears. Each would end the process.
_WARNINGS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def _ending_signals() -> list[signal.Signals]:
    """A warning counts only if nobody has ignored it, as nohup does, or found a use for it."""
    warnings = [getattr(signal, name) for name in _WARNINGS if hasattr(signal, name)]
    return [signal.SIGTERM, *(x for x in warnings if signal.getsignal(x) == signal.SIG_DFL)]


@contextlib.contextmanager
def stop_signals(received: list[int]) -> Iterator[None]:
    """Note a request to stop in `received`. A second one, a while later, has its usual effect.

    Meanwhile the loader's workers outlast such signals, because the last step needs them.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, *_ending_signals())}
    owner, first = os.getpid(), 0.0

    def note(number: int, _: Any) -> None:
        nonlocal first
        if os.getpid() != owner:
            return
        if not received:
            first = time.monotonic()
            received.append(number)
        elif number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() > first + _ECHO_SECONDS:
            signal.signal(number, previous[signal.Signals(number)])
            signal.raise_signal(number)

    for number in previous:
        signal.signal(number, note)
    shield = _shield(owner)
    shield.value += 1
    try:
        yield
    finally:
        shield.value -= 1
        for number, handler in previous.items():
            signal.signal(number, handler)


@functools.cache
def _shield(process: int) -> Any:
    """A count that this process shares with its workers, however they are started."""
    return multiprocessing.RawValue("b", 0)


def worker_setup() -> Callable[[int], None]:
    """The `worker_init_fn` of every loader."""
    return functools.partial(_handle_in_worker, _shield(os.getpid()))


def _handle_in_worker(shield: Any, worker: int) -> None:
    def leave(number: int, frame: Any) -> None:
        if not shield.value:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in _ending_signals():
        signal.signal(number, leave)
