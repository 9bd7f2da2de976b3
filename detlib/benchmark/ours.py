"""detlib as a contender: the very steps that training and testing run."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detlib import precision
from detlib.benchmark import workload
from detlib.config import Config, detector_name
from detlib.config.resolver import resolved_with
from detlib.data.loader import Batch
from detlib.engine.step import TrainStep
from detlib.inference.step import inference_step, observe_dtypes
from detlib.modeling import build_detection_model
from detlib.solver import WarmupMultiStepLR, make_optimizer
from detlib.utils.nested import flatten

logger = logging.getLogger(__name__)

_DETECTIONS = 35
Weights = dict[str, Tensor]


def timing_config(cfg: Config, batch_size: int) -> Config:
    """A rate in proportion to the batch, and a tenth of that: the model keeps doing like work."""
    cfg = cfg.clone()
    cfg.SOLVER["BASE_LR"] *= 0.1 * batch_size / cfg.SOLVER.IMS_PER_BATCH
    return cfg


class Ours:
    def __init__(
        self,
        cfg: Config,
        weights: Weights,
        dtype: str,
        mode: str,
        batch_size: int,
        together: bool = False,
    ) -> None:
        # Pooling views, or accumulating, would only repeat the step.
        cfg = resolved_with(cfg, {"TEST.BBOX_AUG.ENABLED": False, "SOLVER.ACCUMULATE_STEPS": 1})
        self.cfg, self.mode = cfg, mode
        self.strategy = strategy = precision.build(dtype, cfg.MODEL.DEVICE)
        model = build_detection_model(cfg)
        model.load_state_dict(weights)
        model.to(strategy.device).train(mode == "train")
        self.optimizer = (
            make_optimizer(timing_config(cfg, batch_size), model) if mode == "train" else None
        )
        self.written_model, self.model = model, strategy.prepare(model, self.optimizer)
        self.step: Any
        if mode == "train":
            self.step = TrainStep(cfg, self.model, strategy, together)
        else:
            self.step = inference_step(cfg, self.model, strategy)

    def observed(self) -> str:
        return observe_dtypes(self.written_model, self.strategy)["backbone"]

    def calibrate(self, batches: Sequence[Batch]) -> None:
        with self.strategy.calibrating():
            for batch in batches:
                self.run(batch)

    def used_graphs(self) -> bool:
        return (self.step.gradients if self.mode == "train" else self.step).replays > 0

    def convert(self, batch: Batch) -> Batch:
        return batch

    def run(self, inputs: Batch) -> Any:
        if self.mode == "train":
            return self.step.run([(inputs.images, inputs.targets)])
        return self.step(inputs.images).valid

    def work(self, result: Tensor) -> dict[str, float]:
        if self.mode != "train":
            return {"detections": result.sum().item() / len(result)}
        values, losses = result.tolist(), len(self.step.loss_names)
        counts = dict(zip(self.step.count_names, values[losses:], strict=True))
        return {"loss": sum(values[:losses]), **counts}


def warm_train(cfg: Config, weights: Weights, batches: Sequence[Batch], steps: int) -> Weights:
    """An untrained model has few positive ROIs and senseless detections, so it is timed wrongly."""
    ours = Ours(cfg, weights, "auto", "train", 10 * len(batches[0].indices))
    assert ours.optimizer is not None
    schedule = WarmupMultiStepLR(ours.optimizer, (), warmup_factor=0.01, warmup_iters=steps // 3)
    for step, batch in enumerate(itertools.islice(itertools.cycle(batches), steps)):
        schedule.seek(step)
        ours.run(batch)
    return {key: value.to("cpu", torch.float32) for key, value in ours.model.state_dict().items()}


def with_detections(
    cfg: Config, weights: Weights, images: workload.Selection, graphs: bool
) -> Config:
    """A young model finds next to nothing, which would leave its mask head idle on both sides.

    For such a model, the score threshold is lowered until an image has about `_DETECTIONS`.
    """
    is_one_stage = detector_name(cfg) == "RetinaNet"
    key = "MODEL.RETINANET.INFERENCE_TH" if is_one_stage else "MODEL.ROI_HEADS.SCORE_THRESH"
    ours = Ours(resolved_with(cfg, {key: 0.0}), weights, "auto", "infer", 1)
    loader = workload.make_loader(cfg, images, "infer", 1, graphs)
    batches = workload.resident(loader, ours.strategy.device)[:8]
    scores = torch.cat([ours.step(batch.images).scores.flatten() for batch in batches])
    if (scores > flatten(cfg)[key]).sum() >= len(batches):
        return cfg
    threshold = scores.topk(min(len(scores), _DETECTIONS * len(batches)))[0][-1].item()
    logger.info("%s is lowered to %.4f, so that there are detections to time", key, threshold)
    return resolved_with(cfg, {key: threshold})
