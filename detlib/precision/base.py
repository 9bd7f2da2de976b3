"""The strategy interface. The base class is plain float32; others override little."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.errors import DetlibError
from detlib.precision.flat import FlatLayout
from detlib.precision.loss_scale import LossScale
from detlib.precision.optimizers import create_momentum, guarded_step, parameters_of
from detlib.precision.tf32 import using_tf32


class GradientBuffer(NamedTuple):
    """The gradients of `parameters`, all of one dtype; each starts at its entry of `offsets`."""

    flat: Tensor
    parameters: list[Tensor]
    offsets: list[int]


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
        self.gradient_buffers: list[GradientBuffer] = []

    @classmethod
    def create(cls, device: torch.device) -> "Strategy":
        """What `build` calls. A strategy with several backends picks one here."""
        return cls(device)

    def check(self) -> None:
        """Raise a DetlibError if the strategy cannot run on `self.device`."""

    def caveat(self) -> str:
        """Why it may be slow on `self.device`, for the log."""
        if self.device.type == "cpu" and self.dtype == torch.float16:
            return "Most processors only emulate float16. If this is slow, set DTYPE float32."
        return ""

    def prepare(self, model: nn.Module, optimizer: Optimizer | None = None) -> nn.Module:
        """Ready a model that is on the device and holds its weights. Use the module returned."""
        self.model, self._optimizer = model, optimizer
        parameters = parameters_of(optimizer) if optimizer else []
        if optimizer:
            create_momentum(optimizer)
            model.zero_grad()
        self._convert()
        trained = set(parameters)
        # In the model's order, which is roughly the reverse of the order that backward fills.
        parameters = [p for p in dict.fromkeys([*model.parameters(), *parameters]) if p in trained]
        self.gradient_buffers = []
        for dtype in dict.fromkeys(p.dtype for p in parameters if p.requires_grad):
            members = [p for p in parameters if p.requires_grad and p.dtype == dtype]
            layout = FlatLayout(members)
            flat = layout.zeros(dtype, self.device)
            self.gradient_buffers.append(GradientBuffer(flat, members, layout.offsets))
            self._gradients.update(zip(members, layout.views(flat), strict=True))
        self._attach_gradients()
        return model

    def _convert(self) -> None:
        """Change `self.model`, and the optimizer if there is one, in place."""

    def cast(self, inputs: Tensor) -> Tensor:
        """Network inputs as the model takes them. Never pass it boxes or other geometry."""
        return inputs

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Wraps the forward pass and the loss, in training and inference."""
        with using_tf32(self.tf32):
            yield

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Add the loss's gradients; call it several times before `step` to accumulate."""
        self._attach_gradients()
        with using_tf32(self.tf32), self._scaled(loss) as scaled:
            scaled.backward(retain_graph=retain_graph)

    @contextlib.contextmanager
    def _scaled(self, loss: Tensor) -> Iterator[Tensor]:
        yield loss.float() * self.scale.value

    def step(self, max_norm: float = 0.0) -> None:
        """Update the weights and clear the gradients. `max_norm` above 0 clips their true norm.

        A step with a non-finite gradient changes nothing, and is counted.
        """
        self._attach_gradients()
        self.scale.update(self._update(max_norm))
        for buffer in self.gradient_buffers:
            buffer.flat.zero_()

    def _update(self, max_norm: float) -> Tensor:
        return guarded_step(self.optimizer, self.scale.value, max_norm)

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            raise DetlibError("To train, call strategy.prepare(model, optimizer) first.")
        return self._optimizer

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
            if parameter.grad is not gradient:
                if parameter.grad is not None:  # from a backward pass that was not ours
                    gradient.copy_(parameter.grad)
                parameter.grad = gradient
