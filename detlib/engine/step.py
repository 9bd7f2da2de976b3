"""One training step, on the fastest path that the device allows."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detlib import distributed
from detlib.config import Config
from detlib.engine.reducer import GradientReducer
from detlib.errors import DetlibError
from detlib.graphs import GraphRunner
from detlib.graphs.staged import StagedRunner, leaving_no_trace
from detlib.inference.compiling import compile_dense_parts
from detlib.inference.step import uses_graphs, while_hooked
from detlib.modeling import Detector
from detlib.modeling.detectors.base import splits_its_step
from detlib.precision import Strategy
from detlib.precision.kept_buffers import changing_buffers
from detlib.precision.optimizers import is_fused
from detlib.structures import BoxList, Images, Targets, pack_images, pack_targets, to_image_list
from detlib.utils.constants import distrust_constants
from detlib.utils.tensors import map_tensors

logger = logging.getLogger(__name__)

_LOSS_ORDER = ("loss_classifier", "loss_box_reg", "loss_mask", "loss_kp")


class TrainStep:
    """`step(images, targets)` runs forward and backward, makes one update, and returns the losses.

    It follows `SOLVER.ACCUMULATE_STEPS` and `SOLVER.CLIP_GRAD_NORM`, sums gradients under
    torchrun, and on a GPU replays recurring shapes as CUDA graphs.
    """

    def __init__(
        self, cfg: Config, model: Detector, strategy: Strategy, together: bool = True
    ) -> None:
        """`model` is what `strategy.prepare` returned. `together`: with any other processes."""
        self.model, self.strategy = model, strategy
        self.passes, self.max_norm = cfg.SOLVER.ACCUMULATE_STEPS, cfg.SOLVER.CLIP_GRAD_NORM
        # Each is called inside the update's graph, with whether the step was skipped.
        self.within_update: list[Callable[[Tensor], None]] = []
        self.loss_names: list[str] = []
        self.count_names: list[str] = []
        self.updating = False  # While this is true, the weights may be half way through a step.
        self._staged = model if splits_its_step(model, strategy.model) else None

        compile_dense_parts(cfg, model, strategy)
        self.reducer, self._all_passes = None, self.passes
        self.uses_graphs = uses_graphs(cfg, strategy)
        if together and distributed.is_active():
            self.reducer = GradientReducer(strategy.gradient_buffers, strategy.device)
            self._all_passes *= distributed.get_world_size()
            if _synchronise_norms(model) and self.uses_graphs:
                logger.info("Synchronised batch norms cannot be captured, so there are no graphs.")
                self.uses_graphs = False
        self.gradients = StagedRunner(
            self, strategy.device, enabled=self.uses_graphs, eager_while=while_hooked(model)
        )
        # Only a fused optimizer can skip an overflow without asking the host.
        graphed_update = self.uses_graphs and is_fused(strategy.optimizer)
        self.update = GraphRunner(self.apply_update, strategy.device, enabled=graphed_update)

    def __call__(self, images: Any, targets: Targets | Sequence[BoxList]) -> dict[str, Tensor]:
        """Takes a batch as `make_data_loader` gives it, or as `Images` and `Targets`."""
        if not self.model.training:
            raise DetlibError("The model is in eval mode. Call model.train() before a step.")
        values = self.run(self._parts(images, targets))
        return dict(zip(self.loss_names, values.unbind(), strict=False))

    def run(self, parts: Iterable[tuple[Images, Targets]]) -> Tensor:
        """A step on a batch that is on the device, in `passes` parts.

        Returns a vector on the device, with an entry for each of `loss_names` and `count_names`.
        """
        values = []
        for number, (images, targets) in enumerate(parts, 1):
            if self.reducer and number == self.passes:
                self.reducer.arm()
            values.append(self.gradients(images, targets))
        if self.reducer:
            self.reducer.finish()
        self.updating = True
        self.update()
        self.updating = False
        distrust_constants()
        return values[0] if len(values) == 1 else torch.stack(values).mean(0)

    def _parts(self, images: Any, targets: Any) -> list[tuple[Images, Targets]]:
        if not isinstance(images, Images):
            images = pack_images(to_image_list(images))
        count = len(targets.boxes) if isinstance(targets, Targets) else len(targets)
        if count != len(images.sizes) or count % self.passes:
            raise DetlibError(
                f"A step needs a target for each image, and a multiple of "
                f"SOLVER.ACCUMULATE_STEPS ({self.passes}) images. It got {len(images.sizes)} "
                f"images and {count} targets."
            )
        parts, size = [], count // self.passes
        for start in range(0, count, size):
            rows = slice(start, start + size)
            if isinstance(targets, Targets):
                part = _rows_of(targets, rows)._replace(edges=targets.edges)
            else:
                part = pack_targets(targets[rows], self.uses_graphs, images.pixels.shape[2:])
            parts.append((_rows_of(images, rows), part))
        return map_tensors(lambda x: x.to(self.strategy.device, non_blocking=True), parts)

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        self.strategy.backward(loss / self._all_passes, retain_graph)
        if self.reducer:
            self.reducer.end_of_backward()

    def apply_update(self) -> None:
        skipped = self.strategy.step(self.max_norm)
        for function in self.within_update:
            function(skipped)

    # The rest is what `StagedRunner` calls. A detector that does not split its step runs whole in
    # the last stage.

    def before_count(self, *inputs: Any) -> tuple[Any, Tensor | None, int]:
        if self._staged is None:
            return inputs, None, 0
        with self.strategy.autocast():
            sampled = self._staged.sample(*inputs)
        count = sampled.instances if sampled.most_instances else None
        return (sampled, len(inputs[0].sizes)), count, sampled.most_instances

    def while_reading_count(self, state: Any) -> dict[str, Tensor]:
        if self._staged is None:
            return {}
        with self.strategy.autocast():
            return self._staged.box_losses(state[0])

    def after_count(self, state: Any, partial: dict[str, Tensor], size: int, again: bool) -> Tensor:
        counts = {}
        with self.strategy.autocast():
            if self._staged is None:
                losses = self.model.losses(*state)
            else:
                sampled, images = state
                losses = self._staged.instance_losses(sampled, partial, max(1, size))
                counts = {
                    "box_rois": sampled.rois / images,
                    "mask_rois": sampled.instances / images,
                }
        self._name_values(losses, counts)
        values = torch.stack([losses[name].float() for name in self.loss_names])
        self.backward(values.sum(), retain_graph=again)
        return torch.cat([values.detach(), *(count[None] for count in counts.values())])

    def _name_values(self, losses: Any, counts: dict[str, Tensor]) -> None:
        is_dict = isinstance(losses, dict) and len(losses) > 0
        if not is_dict or not all(isinstance(x, Tensor) and x.dim() == 0 for x in losses.values()):
            raise DetlibError("A detector's `losses` must return a dict of scalar tensors.")
        if not self.loss_names:
            self.loss_names = [name for name in _LOSS_ORDER if name in losses]
            self.loss_names += [name for name in losses if name not in _LOSS_ORDER]
            self.count_names = list(counts)
        if losses.keys() != set(self.loss_names):
            raise DetlibError(
                f"Every step must give the same losses, but {sorted(self.loss_names)} were "
                f"followed by {sorted(losses)}. Return a zero for one that does not apply."
            )

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        if self.reducer:  # The real pass is over, and no other may be summed.
            self.reducer.finish()
        gradients = [buffer.flat for buffer in self.strategy.gradient_buffers]
        buffers = changing_buffers(self.strategy.model).values()
        return leaving_no_trace([*gradients, *buffers], self.strategy.device)


def _rows_of(batch: Any, rows: slice) -> Any:
    return map_tensors(lambda x: x[rows], batch)


def _synchronise_norms(model: nn.Module) -> bool:
    """Make detlib's trainable batch norms use all processes' images. Returns whether any does."""
    if distributed.get_world_size() == 1:
        return False
    norms: list[Any] = [module for module in model.modules() if hasattr(module, "synchronised")]
    for norm in norms:
        norm.synchronised = True
    return bool(norms)
