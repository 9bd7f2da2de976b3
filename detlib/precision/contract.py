"""What every strategy must do, as checks that run on a small network.

    python -m detlib.precision.contract NAME [DEVICE]

In a test suite, call each of `CHECKS` with the strategy's name and a device.
"""

import contextlib
import io
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close

from detlib.precision.registry import build
from detlib.precision.tf32 import tf32_settings

Device = str | torch.device


class _Network(nn.Module):
    """It has a frozen layer, a batch norm and a layer that is used twice."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1).requires_grad_(False)
        self.shared, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.head = nn.Linear(8 * 4 * 4, 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.shared(self.stem(x))).relu()
        return self.head(self.shared(x).flatten(1))


class _Run:
    def __init__(self, name: str, device: Device, rate: float = 0.01, saved: Any = None) -> None:
        self.strategy = build(name, device)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = _Network().to(self.strategy.device)
            self.images = torch.randn(16, 3, 4, 4).to(self.strategy.device)
        self.labels = torch.arange(16, device=self.strategy.device) % 4
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.SGD(self.trained.values(), rate, 0.9, fused=True)
        if saved:
            model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        self.model = self.strategy.prepare(model, self.optimizer)
        if saved:
            self.strategy.load_state_dict(saved["precision"])

    def logits(self) -> Tensor:
        with self.strategy.autocast():
            return self.model(self.strategy.cast(self.images))

    def step(self, *factors: float, max_norm: float = 0.0) -> float:
        """One update, from a backward pass for each of `factors` times the loss."""
        for factor in factors or (1.0,):
            loss = F.cross_entropy(self.logits().float(), self.labels)
            self.strategy.backward(loss * factor)
        self.strategy.step(max_norm)
        return loss.item()

    def change(self, *factors: float, max_norm: float = 0.0) -> Tensor:
        """How far the first step that is not skipped moves the weights."""
        before = self.weights()
        for _ in range(30):
            self.step(*factors, max_norm=max_norm)
            if not self.weights().equal(before):
                break
        return self.weights() - before

    def weights(self) -> Tensor:
        state = self.strategy.model_state()
        return torch.cat([state[name].flatten() for name in self.trained])

    def skipped(self) -> int:
        return int(self.strategy.metrics()["skipped_steps"])

    def save(self) -> Any:
        file = io.BytesIO()
        state = {"model": self.strategy.model_state(), "optimizer": self.optimizer.state_dict()}
        torch.save({**state, "precision": self.strategy.state_dict()}, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _assert_near(change: Tensor, expected: Tensor) -> None:
    error = ((change - expected).norm() / expected.norm()).item()
    assert error < 0.1, f"the update is {error:.0%} away from float32's"


def observed_dtype_is_the_promised_one(name: str, device: Device) -> None:
    run = _Run(name, device)
    assert run.logits().dtype == run.strategy.dtype, run.logits().dtype


def loss_falls_and_stays_near_float32(name: str, device: Device) -> None:
    run, reference = _Run(name, device), _Run("float32_ieee", device)
    losses = [run.step() for _ in range(40)]
    expected = [reference.step() for _ in range(40 - run.skipped())]
    assert losses[-1] < 0.5 * losses[0], losses
    assert abs(losses[-1] - expected[-1]) < 0.02 * expected[0], (losses[-1], expected[-1])


def overflow_leaves_the_weights_untouched(name: str, device: Device) -> None:
    run = _Run(name, device)
    for steps_before in (0, 5):  # A first step that overflows is a case of its own.
        for _ in range(steps_before):
            run.step()
        weights, skipped = run.weights(), run.skipped()
        running = [parameter.detach().clone() for parameter in run.trained.values()]
        buffers = [buffer.clone() for buffer in run.model.buffers()]
        run.step(float("inf"))
        assert_close(list(run.model.buffers()), buffers, rtol=0, atol=0)
        assert_close(run.weights(), weights, rtol=0, atol=0)
        assert_close(list(run.trained.values()), running, rtol=0, atol=0)
        assert run.skipped() == skipped + 1
    assert run.change().isfinite().all()


def clipping_sees_unscaled_gradients(name: str, device: Device) -> None:
    for max_norm in (0.1, 100.0):  # The first binds. Only a scaled gradient would reach the second.
        change = _Run(name, device).change(max_norm=max_norm)
        _assert_near(change, _Run("float32_ieee", device).change(max_norm=max_norm))


def gradients_accumulate(name: str, device: Device) -> None:
    _assert_near(_Run(name, device).change(0.25, 0.75), _Run("float32_ieee", device).change())


def small_updates_do_not_round_away(name: str, device: Device) -> None:
    run, reference = _Run(name, device, rate=1e-5), _Run("float32_ieee", device, rate=1e-5)
    start = reference.weights()
    for _ in range(20):
        run.step()
    for _ in range(20 - run.skipped()):
        reference.step()
    _assert_near(run.weights() - start, reference.weights() - start)


def resuming_equals_an_unbroken_run(name: str, device: Device) -> None:
    whole = _Run(name, device)
    whole.step(float("inf"))  # This moves the loss scale from its first value.
    for _ in range(10):
        whole.step()
    saved = whole.save()
    assert {t.dtype for t in saved["model"].values() if t.is_floating_point()} == {torch.float32}
    resumed = _Run(name, device, saved=saved)
    for _ in range(10):
        whole.step()
        resumed.step()
    tolerance = 0 if whole.strategy.device.type == "cpu" else 1e-3  # cuDNN need not repeat itself
    assert_close(resumed.weights(), whole.weights(), rtol=0, atol=tolerance)
    assert resumed.strategy.state_dict() == whole.strategy.state_dict()


def global_flags_are_restored_after_an_exception(name: str, device: Device) -> None:
    def flags() -> list[Any]:
        autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
        optimising = torch._C._get_graph_executor_optimize()
        return [*tf32_settings(), *autocast, optimising, F.conv2d, torch.cat]

    before = flags()
    run = _Run(name, device)
    with contextlib.suppress(ZeroDivisionError), run.strategy.autocast():
        raise ZeroDivisionError
    with contextlib.suppress(RuntimeError):
        run.strategy.backward(run.logits().detach().sum())
    assert flags() == before


CHECKS = [
    observed_dtype_is_the_promised_one,
    loss_falls_and_stays_near_float32,
    overflow_leaves_the_weights_untouched,
    clipping_sees_unscaled_gradients,
    gradients_accumulate,
    small_updates_do_not_round_away,
    resuming_equals_an_unbroken_run,
    global_flags_are_restored_after_an_exception,
]

if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    for check in CHECKS:
        check(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "auto")
        print("ok:", check.__name__.replace("_", " "))
