"""One inference step, on the fastest path that the device allows."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from detlib.config import Config
from detlib.graphs import GraphRunner, detectors_can_be_captured
from detlib.inference.augmentation import AugmentedStep
from detlib.inference.compiling import compile_dense_parts, uncompiled
from detlib.modeling import Detector
from detlib.modeling.fusion import hook_tables
from detlib.precision import Strategy
from detlib.structures import Detections, Images
from detlib.utils.constants import Constants, distrust_constants

logger = logging.getLogger(__name__)


def uses_graphs(cfg: Config, strategy: Strategy) -> bool:
    if not (cfg.MODEL.CUDA_GRAPHS and strategy.capturable):
        return False
    return detectors_can_be_captured(strategy.device)


def while_hooked(model: nn.Module) -> Callable[[], bool]:
    """An `eager_while` for a graph runner, because a replay would call none of a model's hooks."""
    tables, reported = hook_tables(model.modules()), False

    def is_hooked() -> bool:
        nonlocal reported
        if any(tables) and not reported:
            logger.info("The model runs without CUDA graphs while it has hooks.")
            reported = True
        return any(tables)

    return is_hooked


def inference_step(cfg: Config, model: Detector, strategy: Strategy) -> GraphRunner:
    """Maps `Images` to `Detections`. `model` is what `strategy.prepare` returned, in eval mode."""
    if cfg.TEST.BBOX_AUG.ENABLED:
        return GraphRunner(AugmentedStep(cfg, model, strategy), strategy.device, enabled=False)

    compile_dense_parts(cfg, model, strategy)
    graphs, constants, is_hooked = uses_graphs(cfg, strategy), Constants(), while_hooked(model)

    def detect(images: Images) -> Detections:
        with torch.no_grad(), strategy.autocast(), constants.in_use():
            return model.detect(images)

    def needs_python() -> bool:
        return is_hooked() or constants.are_stale()

    return GraphRunner(detect, strategy.device, enabled=graphs, eager_while=needs_python)


class _Seen(Exception):
    """Ends a forward pass that has shown all that was wanted of it."""


def observe_dtypes(model: Any, strategy: Strategy) -> dict[str, str]:
    """The dtypes that really come out of the backbone's first layer, and the first one after it.

    `model` must not be scripted, or it would take no hooks.
    """
    observed: dict[str, str] = {}
    backbone = set(model.backbone.modules()) if hasattr(model, "backbone") else set()

    def in_8_bits(layer: nn.Module) -> bool:
        return bool(getattr(vars(layer).get("int8"), "ranges", None))

    def note(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        dtype = str(output.dtype).removeprefix("torch.")
        if in_8_bits(layer):
            dtype = str(torch.int8).removeprefix("torch.")
        observed.setdefault("backbone", dtype)
        if layer not in backbone:
            observed["heads"] = dtype
            raise _Seen

    pixels = torch.zeros(1, 3, 64, 64, dtype=torch.uint8, device=strategy.device)
    images = Images(pixels, torch.full((1, 2), 64, device=strategy.device))
    layers = [x for x in model.modules() if isinstance(x, nn.Conv2d | nn.Linear)]
    layers = [x for x in layers if in_8_bits(x)] or layers
    with contextlib.ExitStack() as hooks, contextlib.suppress(_Seen):
        for layer in layers[:1] + [layer for layer in layers[1:] if layer not in backbone]:
            hooks.enter_context(layer.register_forward_hook(note))
        with evaluating(model), torch.no_grad(), strategy.autocast(), uncompiled(model):
            model.detect(images)
    return {part: observed.get(part, "nothing") for part in ("backbone", "heads")}


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which every submodule gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    if model.training:  # Graphs of the user's own may have trained it.
        distrust_constants()
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
