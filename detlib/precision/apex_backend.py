"""O1 and O2 on NVIDIA's `apex.amp`, which apex had up to its tag 25.05.

That code is frozen, so its private names are safe to lean on. It expects one model for each
process; here each strategy holds its own share of apex's global state.
"""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from detlib.precision.base import Strategy
from detlib.precision.half_weights import halve, widened_state
from detlib.precision.loss_scale import BOUNDS
from detlib.precision.optimizers import parameters_of

logger = logging.getLogger(__name__)


def is_available(device: torch.device) -> bool:
    return device.type == "cuda" and imports()


def imports() -> bool:
    try:
        return hasattr(importlib.import_module("apex.amp"), "initialize")
    # It is absent, too new, built for another torch, or PyPI's namesake.
    except Exception as error:
        logger.info("apex.amp cannot be imported (%s), so torch runs the same recipe", error)
        return False


class _Apex(Strategy):
    backend = "apex.amp"
    dtype = torch.float16
    capturable = False  # It reads the overflow flag on the host.

    def _initialize(self, level: str) -> None:
        self._amp: Any = importlib.import_module("apex.amp")
        self._amp.initialize(
            self.model, self._optimizer, opt_level=level, verbosity=0, min_loss_scale=BOUNDS[0]
        )
        self._share = dict(vars(self._amp._amp_state))

    def _resume_apex(self) -> Any:
        vars(self._amp._amp_state).update(self._share)
        return self._amp

    @contextlib.contextmanager
    def scaled(self, loss: Tensor) -> Iterator[Tensor]:
        with self._resume_apex().scale_loss(loss, self.optimizer, delay_unscale=True) as scaled:
            yield scaled

    def update(self, max_norm: float) -> Tensor:
        amp = self._resume_apex()
        self.optimizer._amp_stash.params_have_scaled_gradients = True  # type: ignore[attr-defined]
        with amp.scale_loss(torch.zeros(()), self.optimizer):
            pass  # Leaving it unscales all that has accumulated, and checks it.
        overflow = bool(amp._amp_state.loss_scalers[0]._has_overflow)
        if max_norm > 0 and not overflow:
            torch.nn.utils.clip_grad_norm_(list(amp.master_params(self.optimizer)), max_norm)
        self.optimizer.step()  # apex has disarmed it if there was an overflow
        return torch.tensor(overflow, device=self.device)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)  # Our scale follows the same schedule as apex's.
        scaler = {"loss_scale": float(self.scale.value), "unskipped": int(self.scale.clean_steps)}
        self._resume_apex().load_state_dict({"loss_scaler0": scaler})


class O1(_Apex):
    def convert(self) -> None:
        self._initialize("O1")
        handle = self._amp._amp_state.handle
        handle._enable_caching = False  # Its cache fails on a weight that is used twice.
        # apex patches torch for the whole process. Keep its patches for `autocast` alone.
        self._originals = handle._all_wrappers[::-1]
        self._patches = [
            (o, name, self._amp.utils.get_func(o, name)) for o, name, _ in self._originals
        ]
        self._install(self._originals)

    def _install(self, functions: list[tuple[Any, str, Any]]) -> None:
        for owner, name, function in functions:
            self._amp.utils.set_func(owner, name, function)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        self._install(self._patches)
        try:
            with super().autocast():
                yield
        finally:
            self._install(self._originals)


class O2(_Apex):
    def cast(self, inputs: Tensor) -> Tensor:
        return inputs.half() if inputs.is_floating_point() else inputs

    def convert(self) -> None:
        model, optimizer = self.model, self._optimizer
        self._exact: dict[Tensor, Tensor] = {p: p.detach() for p in model.parameters()}
        buffers = {buffer: buffer.detach() for buffer in model.buffers()}
        weights = parameters_of(optimizer) if optimizer else []
        states = [dict(optimizer.state.get(weight, {})) for weight in weights] if optimizer else []
        self._initialize("O2")

        # apex has rounded every buffer, and would round every input: geometry among them.
        del model.forward
        for buffer, value in buffers.items():
            buffer.data = value
        halve(model, spare_norms=True)
        if optimizer is None:
            self._exact = {}
            return
        # It has also rounded the momentum, and makes its masters from the rounded weights.
        optimizer.zero_grad()
        for weight, master, state in zip(weights, parameters_of(optimizer), states, strict=True):
            master.data.copy_(self._exact[weight])
            self._exact[weight] = master
            if state:
                optimizer.state[master] = state

    def model_state(self) -> dict[str, Tensor]:
        return widened_state(self.model, self._exact)
