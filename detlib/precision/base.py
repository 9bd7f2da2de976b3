"""The strategy interface. The base class is plain float32; others override little."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.errors import DetlibError
from detlib.precision.flat import FlatLayout
from detlib.precision.kept_buffers import KeptBuffers
from detlib.precision.loss_scale import LossScale
from detlib.precision.optimizers import create_momentum, guarded_step, parameters_of
from detlib.precision.tf32 import using_tf32
from detlib.utils.memory import keep_freed_memory

Model = TypeVar("Model", bound=nn.Module)


class GradientBuffer(NamedTuple):
    """The gradients of `parameters`, all of one dtype; each starts at its entry of `offsets`."""

    flat: Tensor
    parameters: list[Tensor]
    offsets: list[int]


# A strategy holds its models, so their ids cannot be reused while it is here.
_BY_MODEL: "weakref.WeakValueDictionary[int, Strategy]" = weakref.WeakValueDictionary()


def strategy_of(model: nn.Module) -> "Strategy | None":
    """The strategy that last prepared `model`, if it is still alive."""
    return _BY_MODEL.get(id(model))


class Strategy:
    """How one model computes and trains in a given precision.

        model = strategy.prepare(model, optimizer)
        with strategy.autocast():
            loss = criterion(model(strategy.cast(x)), y)
        strategy.backward(loss)
        strategy.step()

    Gradients live in fixed buffers, which `step` clears, so a CUDA graph can write to them.
    """

    name = "float32"  # `build` sets it.
    backend = "torch"
    dtype = torch.float32  # What convolutions and linear layers compute in.
    tf32 = True
    capturable = True  # Whether its steps may run inside a CUDA graph.
    compilable = True  # Whether MODEL.COMPILE can work with it.
    trains = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.check()
        if device.type == "cpu":
            keep_freed_memory()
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

    def check_trains(self) -> None:
        if not self.trains:
            raise DetlibError(
                f"DTYPE {self.name} is for testing, predicting and exporting, and cannot train. "
                "Train in another DTYPE, then run `detlib calibrate`."
            )

    def calibrating(self) -> contextlib.AbstractContextManager[None]:
        """Run the prepared model on real inputs within, for a strategy that needs their ranges."""
        return contextlib.nullcontext()

    def caveat(self) -> str:
        """Why it may be slow on `self.device`, for the log."""
        if self.device.type == "cpu" and self.dtype == torch.float16:
            return "Most processors only emulate float16. If this is slow, set DTYPE float32."
        return ""

    def prepare(self, model: Model, optimizer: Optimizer | None = None) -> Model:
        """Ready a model that is on the device and holds its weights. Use the module returned."""
        self.model: nn.Module = model
        self._optimizer = optimizer
        parameters = parameters_of(optimizer) if optimizer else []
        if optimizer:
            create_momentum(optimizer)
            model.zero_grad()
        self.convert()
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
        if optimizer:
            self.kept_buffers = KeptBuffers(model)
        self.serve(model)
        return model

    def serve(self, prepared: nn.Module) -> None:
        """Note a module that `prepare` returns, so that `strategy_of` finds this strategy."""
        self._prepared = prepared
        _BY_MODEL[id(prepared)] = self

    def convert(self) -> None:
        """Change `self.model`, and the optimizer if there is one, in place. `prepare` calls it."""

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
        with using_tf32(self.tf32), self.scaled(loss) as scaled:
            scaled.backward(retain_graph=retain_graph)

    @contextlib.contextmanager
    def scaled(self, loss: Tensor) -> Iterator[Tensor]:
        """Gives what `backward` differentiates, and wraps the backward pass."""
        yield loss.float() * self.scale.value

    def step(self, max_norm: float = 0.0) -> Tensor:
        """Update the weights and clear the gradients. `max_norm` above 0 clips their true norm.

        A step with a non-finite gradient changes nothing, not even a buffer that its forward pass
        moved, and is counted. Returns whether this was one, as a tensor on the device.
        """
        self._attach_gradients()
        overflow = self.update(max_norm)
        self.scale.update(overflow)
        self.kept_buffers.end_step(overflow)
        for buffer in self.gradient_buffers:
            buffer.flat.zero_()
        return overflow

    def update(self, max_norm: float) -> Tensor:
        """Unscale, clip and step, unless a gradient is not finite. Returns whether one was not."""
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
                if parameter.grad is not None:  # It comes from a backward pass that was not ours.
                    gradient.copy_(parameter.grad)
                parameter.grad = gradient
