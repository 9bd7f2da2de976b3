"""One inference step, on the fastest path that the device allows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from detlib.config import Config
from detlib.graphs import GraphRunner, detectors_can_be_captured
from detlib.inference.augmentation import AugmentedStep
from detlib.precision import Strategy
from detlib.structures import Detections, Images


def uses_graphs(cfg: Config, strategy: Strategy) -> bool:
    if not (cfg.MODEL.CUDA_GRAPHS and strategy.capturable):
        return False
    return detectors_can_be_captured(strategy.device)


def inference_step(cfg: Config, model: Any, strategy: Strategy) -> Callable[[Images], Detections]:
    """`model` is what `strategy.prepare` returned, in eval mode."""
    if cfg.TEST.BBOX_AUG.ENABLED:
        return GraphRunner(AugmentedStep(cfg, model, strategy), strategy.device, enabled=False)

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
