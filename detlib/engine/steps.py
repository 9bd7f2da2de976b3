"""One training step and one inference step, on the fastest path that the device allows."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from detlib import distributed, ops
from detlib.config import Config
from detlib.engine import cuda
from detlib.engine.augmented import AugmentedStep
from detlib.engine.graphs import GraphRunner
from detlib.engine.reducer import GradientReducer
from detlib.engine.staged_graphs import StagedRunner
from detlib.precision import Strategy
from detlib.structures import Detections, Images, Targets

_LOSS_ORDER = ("loss_classifier", "loss_box_reg", "loss_mask", "loss_kp")


def uses_graphs(cfg: Config, strategy: Strategy) -> bool:
    """The reference ops wait for the host, so graphs need the kernels."""
    device = strategy.device
    possible = cuda.GraphRecorder.supports(device) and ops.kernels_run_on(device)
    return possible and strategy.capturable and cfg.MODEL.CUDA_GRAPHS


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

    def first(self, *inputs: Any) -> tuple[Any, Tensor, int]:
        with self.strategy.autocast():
            sampled = self.model.sample(*inputs)
        return sampled, sampled.instances, sampled.most_instances

    def meanwhile(self, state: Any) -> dict[str, Tensor]:
        with self.strategy.autocast():
            return self.model.box_losses(state)

    def last(self, state: Any, partial: dict[str, Tensor], size: int, again: bool) -> Tensor:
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
        return cuda.leaving_no_trace(changing, self.strategy.device)


def inference_step(cfg: Config, model: Any, strategy: Strategy) -> Callable[[Images], Detections]:
    """`model` is what `strategy.prepare` returned, in eval mode."""
    if cfg.TEST.BBOX_AUG.ENABLED:
        return AugmentedStep(cfg, model, strategy)

    def detect(images: Images) -> Detections:
        with torch.no_grad(), strategy.autocast():
            return model.detect(images)

    return GraphRunner(detect, strategy.device, enabled=uses_graphs(cfg, strategy))


def observe_dtypes(model: Any, strategy: Strategy) -> dict[str, str]:
    """The dtypes that really come out of the backbone and the heads."""
    pixels = torch.zeros(1, 3, 128, 128, dtype=torch.uint8, device=strategy.device)
    images = Images(pixels, torch.full((1, 2), 128, device=strategy.device))
    with evaluating(model), torch.no_grad(), strategy.autocast():
        outputs = model.probe(images)
    return {part: str(output.dtype).removeprefix("torch.") for part, output in outputs.items()}


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, after which every submodule gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
