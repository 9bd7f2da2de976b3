"""A training run, as its hooks see it."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from detlib import distributed
from detlib.checkpoint import DetectronCheckpointer
from detlib.checkpoint.checkpointer import damaged_state
from detlib.checkpoint.plain_values import for_disk
from detlib.data.loader import Batch
from detlib.data.sampling import derive_seed
from detlib.engine.losses import LossRecord
from detlib.engine.step import TrainStep
from detlib.solver import WarmupMultiStepLR
from detlib.utils.devices import seed_device

if TYPE_CHECKING:
    from detlib.engine.hooks.base import Hook


class Run:
    """Hooks read `cfg`, `model`, `optimizer`, `iteration` and the like, and may call `stop`.

    All randomness is seeded from `SEED` and the iteration, so a resumed run needs no saved
    random state, and nothing that a hook draws can disturb training.
    """

    def __init__(
        self,
        step: TrainStep,
        checkpointer: DetectronCheckpointer,
        dataset: Any,
        hooks: Sequence["Hook"],
        resumed: dict[str, Any],
    ) -> None:
        """`resumed` holds the extras of the checkpoint that has been loaded, if one has."""
        self.cfg, self.model, self.strategy = checkpointer.cfg, step.model, step.strategy
        self.optimizer, self.scheduler = step.strategy.optimizer, checkpointer.scheduler
        self.step, self.checkpointer, self.hooks = step, checkpointer, list(hooks)
        self.is_main = distributed.is_main_process()
        self.iteration: int = resumed.get("iteration", 0)
        self.score = -1.0  # The latest validation's mean AP.
        self.stopping = False
        self.signals: list[int] = []  # Those that have asked the run to stop.
        self.data_seconds = 0.0  # The time spent waiting for the loader, so far.
        self.other_seconds = 0.0  # The time spent saving and validating, so far.
        self.losses = LossRecord(step, dataset, self.cfg.SOLVER.MAX_ITER, self.iteration)
        self._saved_at = self.iteration
        for name, hook in self._named_hooks().items():
            step.within_update.append(functools.partial(hook.within_update, self))
            if name in resumed.get("hooks", {}):
                with damaged_state(f"the checkpoint's {name}"):
                    hook.load_state_dict(resumed["hooks"][name])

    def stop(self) -> None:
        """End the run before its next step, as if it were complete. Any one process may ask."""
        self.stopping = True

    def is_multiple_of(self, period: int) -> bool:
        return period > 0 and self.iteration % period == 0

    def start(self) -> None:
        self.notify("before_train")
        # A state that cannot be saved shows now, and not at the first checkpoint.
        for_disk({"hooks": self._hook_states(), "scheduler": self.scheduler.state_dict()})

    def notify(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)

    def take_step(self, parts: Sequence[Batch]) -> None:
        def seeded() -> Iterator[Any]:
            for number, part in enumerate(parts, 1 + distributed.get_rank() * len(parts)):
                seed = derive_seed(self.cfg.SEED, self.iteration, number)
                seed_device(self.strategy.device, seed)
                yield part.images, part.targets

        values = self.step.run(seeded())
        self.iteration += 1
        if isinstance(self.scheduler, WarmupMultiStepLR):
            self.scheduler.seek(self.iteration)
        elif not isinstance(self.scheduler, ReduceLROnPlateau):  # Validation steps that one.
            self.scheduler.step()
        self.losses.add(values, [index for part in parts for index in part.indices])

    def save(self, name: str = "", alone: bool = False) -> bool:
        """Write a checkpoint, unless the latest loss is not finite. Returns whether there is one.

        Every process must call it, unless `alone`, which is for when the others may be gone.
        """
        self.losses.read_back(alone)
        if self.losses.bad_in_a_row and not name:
            return False
        if name or self.iteration > self._saved_at:
            self.checkpointer.save(
                name or f"model_{self.iteration:07d}",
                self.tested_weights(),
                iteration=self.iteration,
                hooks=self._hook_states(),
            )
            self._saved_at = self.iteration
        return True

    def tested_weights(self) -> dict[str, torch.Tensor]:
        return {key: x for hook in self.hooks for key, x in hook.tested_weights().items()}

    @contextlib.contextmanager
    def with_weights(self, tested: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """The model holds these weights meanwhile, in the memory that its graphs read."""
        own = self.strategy.model.state_dict()
        originals = {key: own[key].clone() for key in tested}
        try:
            for key, value in tested.items():
                own[key].copy_(value)
            yield
        finally:
            for key, value in originals.items():
                own[key].copy_(value)

    @contextlib.contextmanager
    def not_training(self) -> Iterator[None]:
        """Leave the time spent within out of the training rate."""
        self.losses.read_back()
        start = time.perf_counter()
        yield
        self.other_seconds += time.perf_counter() - start

    def _named_hooks(self) -> dict[str, "Hook"]:
        """By their class's name; a second hook of one class has a `+` after it."""
        named: dict[str, Hook] = {}
        for hook in self.hooks:
            name = type(hook).__name__
            while name in named:
                name += "+"
            named[name] = hook
        return named

    def _hook_states(self) -> dict[str, Any]:
        states = {name: hook.state_dict() for name, hook in self._named_hooks().items()}
        return {name: state for name, state in states.items() if state}
