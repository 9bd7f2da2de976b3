"""The training loop."""

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator

from detlib import distributed
from detlib.data.loader import Batch, Loader, on_device
from detlib.engine.run import Run
from detlib.engine.same_run import note_damaged_image
from detlib.errors import BadImage, DetlibError, Interrupted, NonFiniteError
from detlib.utils.signals import stop_signals

logger = logging.getLogger(__name__)


def train_to_the_end(run: Run, loader: Loader) -> None:
    """Take steps until `MAX_ITER`, or until a hook stops the run, and save `model_final`."""
    batches = on_device(loader, run.strategy.device)
    with contextlib.closing(batches), stop_signals(run.signals), _saving_on_failure(run):
        run.start()
        while run.iteration < run.cfg.SOLVER.MAX_ITER:
            parts = _next_parts(run, batches)
            if not parts:
                break
            run.take_step(parts)
            run.notify("after_step")
        run.save("model_final")
        if signals := max(distributed.all_gather(run.signals)):
            raise Interrupted(signals[0], f"iteration {run.iteration}")


def _next_parts(run: Run, batches: Iterator[Batch]) -> list[Batch]:
    """The next batch, or none if a hook has stopped the run. All processes decide alike."""
    start = time.perf_counter()
    parts: list[Batch] = []
    failure: Exception | None = None
    try:
        if not run.stopping:
            parts = [next(batches) for _ in range(run.step.passes)]
    except Exception as error:  # It is a bad image, a dead worker, or a user's own dataset.
        failure = error
    run.data_seconds += time.perf_counter() - start
    if not distributed.any_rank(bool(failure or run.signals or run.stopping)):
        return parts

    news = distributed.all_gather(
        (run.signals[:1], (str(failure) or repr(failure)) if failure else "")
    )
    signals, reasons = (max(column) for column in zip(*news, strict=True))
    if not signals and not reasons:
        return []
    run.save()
    if isinstance(failure, BadImage):
        note_damaged_image(run.cfg, run.iteration, failure.path)
    distributed.synchronize()  # torchrun ends the other processes as soon as one has left.
    if signals:
        raise Interrupted(signals[0], f"iteration {run.iteration}")
    raise failure or DetlibError(f"Another process stopped: {reasons}")


@contextlib.contextmanager
def _saving_on_failure(run: Run) -> Iterator[None]:
    """Whatever ends the run, its last whole step is saved, unless its values have broken."""
    try:
        yield
    except (NonFiniteError, KeyboardInterrupt):  # The second Ctrl-C asks not to wait.
        raise
    except BaseException as error:
        if not run.step.updating:
            traceback.clear_frames(error.__traceback__)  # They may hold all of the memory.
            try:
                run.strategy.kept_buffers.end_step(skipped=True)
                run.save(alone=True)
            except Exception as second:
                if str(second) != str(error):
                    logger.warning("The run could not be saved: %s", second)
        raise
