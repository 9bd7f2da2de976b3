"""The strategy interface. The base class is plain float32; others override little."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.errors import DetlibError
from detlib.precision.loss_scale import LossScale
from detlib.precision.optimizers import create_momentum, guarded_step, parameters_of


class Strategy:
    """How one model computes and trains in a given precision.

        model = strategy.prepare(model, optimizer)
        with strategy.autocast():
            loss = criterion(model(strategy.cast(x)), y)
        strategy.backward(loss)
        strategy.step()

    Gradients live in fixed buffers, which `step` clears, so a CUDA graph can write to them.
    """

    name = "float32"  # set by `build`
    backend = "torch"
    dtype = torch.float32  # what convolutions and linear layers compute in
    tf32 = True
    capturable = True  # whether its steps may run inside a CUDA graph

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.check()
        self.scale = LossScale(device, dynamic=self.dtype == torch.float16)
        self._optimizer: Optimizer | None = None
        self._gradients: dict[Tensor, Tensor] = {}

    def check(self) -> None:
        """Raise a DetlibError if the strategy cannot run on `self.device`."""

    def prepare(self, model: nn.Module, optimizer: Optimizer | None = None) -> nn.Module:
        """Ready a model that is on the device and holds its weights. Use the module returned."""
        self.model, self._optimizer = model, optimizer
        parameters = parameters_of(optimizer) if optimizer else []
        self._convert()
        if optimizer:
            create_momentum(optimizer)
        self._gradients = {p: torch.zeros_like(p) for p in parameters if p.requires_grad}
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        return model

    def _convert(self) -> None:
        """Change `self.model`, and the optimizer if there is one, in place."""

    def cast(self, inputs: Tensor) -> Tensor:
        """Network inputs as the model takes them. Never pass it boxes or other geometry."""
        return inputs

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Wraps the forward pass and the loss, in training and inference."""
        with self._backend_flags():
            yield

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Add the loss's gradients; call it several times before `step` to accumulate."""
        self._attach_gradients()
        with self._backend_flags():
            (loss.float() * self.scale.value).backward(retain_graph=retain_graph)

    def step(self, max_norm: float = 0.0) -> None:
        """Update the weights and clear the gradients. `max_norm` above 0 clips their true norm.

        A step with a non-finite gradient changes nothing, and is counted.
        """
        self._attach_gradients()
        self.scale.update(self._update(max_norm))
        torch._foreach_zero_(self.gradients())

    def _update(self, max_norm: float) -> Tensor:
        return guarded_step(self.optimizer, self.scale.value, max_norm)

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            raise DetlibError("To train, call strategy.prepare(model, optimizer) first.")
        return self._optimizer

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self._gradients if p.grad is not None]

    def metrics(self) -> dict[str, Tensor]:
        return {"loss_scale": self.scale.value, "skipped_steps": self.scale.skipped_steps}

    def model_state(self) -> dict[str, Tensor]:
        """The model's state dict at the best precision held, for any strategy to load."""
        return self.model.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"strategy": self.name, "backend": self.backend, **self.scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what applies from any strategy's state. Call it after `prepare`."""
        self.scale.load_state_dict(state)

    def _attach_gradients(self) -> None:
        """Undo an `optimizer.zero_grad()`, which would cut a graph off from its buffers."""
        for parameter, gradient in self._gradients.items():
            if parameter.grad is None:
                parameter.grad = gradient

    @contextlib.contextmanager
    def _backend_flags(self) -> Iterator[None]:
        flags: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
        changed = [flag for flag in flags if flag.allow_tf32 != self.tf32]
        for flag in changed:
            flag.allow_tf32 = self.tf32
        try:
            yield
        finally:
            for flag in changed:
                flag.allow_tf32 = not self.tf32
