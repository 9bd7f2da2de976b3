"""One training step and one inference step, on the fastest path that the device allows."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from detlib import distributed
from detlib.config import Config
from detlib.engine.reducer import GradientReducer
from detlib.graphs.runner import GraphRunner
from detlib.graphs.staged import StagedRunner, leaving_no_trace
from detlib.inference.step import uses_graphs
from detlib.precision import Strategy
from detlib.structures import Images, Targets

_LOSS_ORDER = ("loss_classifier", "loss_box_reg", "loss_mask", "loss_kp")


class TrainStep:
    """Forward and backward over each part of a batch, then one update.

    A call returns a vector on the device, whose entries `names` lists: each loss, then the box
    and mask ROIs for each image.
    """

    def __init__(
        self, cfg: Config, model: Any, strategy: Strategy, passes: int = 1, together: bool = True
    ) -> None:
        """`model` is what `strategy.prepare` returned. `together`: with any other processes."""
        self.model, self.strategy, self.passes = model, strategy, passes
        self.names: list[str] = []
        self.reducer, self._all_passes = None, passes
        if together and distributed.is_active():
            self.reducer = GradientReducer(strategy.gradient_buffers, strategy.device)
            self._all_passes *= distributed.get_world_size()
        graphs, max_norm = uses_graphs(cfg, strategy), cfg.SOLVER.CLIP_GRAD_NORM
        self.gradients = StagedRunner(self, strategy.device, enabled=graphs)
        self.update = GraphRunner(lambda: strategy.step(max_norm), strategy.device, enabled=graphs)

    def __call__(self, parts: Iterable[tuple[Images, Targets]]) -> Tensor:
        values = []
        for number, (images, targets) in enumerate(parts, 1):
            if self.reducer and number == self.passes:
                self.reducer.arm()
            values.append(self.gradients(images, targets))
        if self.reducer:
            self.reducer.finish()
        self.update()
        return values[0] if len(values) == 1 else torch.stack(values).mean(0)

    def before_count(self, *inputs: Any) -> tuple[Any, Tensor | None, int]:
        with self.strategy.autocast():
            sampled = self.model.sample(*inputs)
        return (
            sampled,
            sampled.instances if sampled.most_instances else None,
            sampled.most_instances,
        )

    def while_reading_count(self, state: Any) -> dict[str, Tensor]:
        with self.strategy.autocast():
            return self.model.box_losses(state)

    def after_count(self, state: Any, partial: dict[str, Tensor], size: int, again: bool) -> Tensor:
        with self.strategy.autocast():
            losses = self.model.instance_losses(state, partial, max(1, size))
        names = [name for name in _LOSS_ORDER if name in losses]
        names += [name for name in losses if name not in names]
        values = torch.stack([losses[name] for name in names])
        self.strategy.backward(values.sum() / self._all_passes, retain_graph=again)
        if self.reducer:
            self.reducer.end_of_backward()
        self.names = [*names, "box_rois", "mask_rois"]
        counts = torch.stack([state.rois, state.instances]) / state.sizes.size(0)
        return torch.cat([values.detach(), counts])

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        if self.reducer:  # the real pass is over, and no other may be summed
            self.reducer.finish()
        changing = [*(b.flat for b in self.strategy.gradient_buffers), *self.model.buffers()]
        return leaving_no_trace(changing, self.strategy.device)
