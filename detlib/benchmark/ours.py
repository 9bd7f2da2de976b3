"""detlib as a contender: the very steps that training and testing run."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detlib import precision
from detlib.config import Config
from detlib.data.loader import Batch
from detlib.engine.step import TrainStep
from detlib.inference.step import inference_step, observe_dtypes
from detlib.modeling import build_detection_model
from detlib.solver import WarmupMultiStepLR, make_optimizer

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
        cfg = cfg.clone()
        cfg.set_values({"TEST.BBOX_AUG.ENABLED": False})  # it would only repeat the step
        self.cfg, self.mode = cfg, mode
        self.strategy = strategy = precision.build(dtype, cfg.MODEL.DEVICE)
        model = build_detection_model(cfg)
        model.load_state_dict(weights)
        model.to(strategy.device).train(mode == "train")
        self.optimizer = (
            make_optimizer(timing_config(cfg, batch_size), model) if mode == "train" else None
        )
        self.model = strategy.prepare(model, self.optimizer)
        self.step = self._step(cfg, self.model, together)
        self.observed = observe_dtypes(self.model, strategy)["backbone"]

    def _step(self, cfg: Config, model: Any, together: bool = False) -> Any:
        if self.mode == "train":
            return TrainStep(cfg, model, self.strategy, together=together)
        return inference_step(cfg, model, self.strategy)

    def plain_step(self) -> Any:
        """The same step, neither scripted nor graphed, so that its parts can be told apart."""
        cfg = self.cfg.clone()
        cfg.set_values({"MODEL.CUDA_GRAPHS": False})
        return self._step(cfg, self.strategy.model)

    def used_graphs(self) -> bool:
        return (self.step.gradients if self.mode == "train" else self.step).replays > 0

    def convert(self, batch: Batch) -> Batch:
        return batch

    def run(self, inputs: Batch) -> Any:
        if self.mode == "train":
            return self.step([(inputs.images, inputs.targets)])
        return self.step(inputs.images).valid

    def work(self, result: Tensor) -> dict[str, float]:
        if self.mode != "train":
            return {"detections": result.sum().item() / len(result)}
        values = dict(zip(self.step.names, result.tolist(), strict=True))
        losses = [values.pop(name) for name in list(values) if name.startswith("loss")]
        return {"loss": sum(losses), **values}


def warm_train(cfg: Config, weights: Weights, batches: Sequence[Batch], steps: int) -> Weights:
    """An untrained model has few positive ROIs and senseless detections, so it is timed wrongly."""
    ours = Ours(cfg, weights, "auto", "train", 10 * len(batches[0].indices))
    assert ours.optimizer is not None
    schedule = WarmupMultiStepLR(ours.optimizer, (), warmup_factor=0.01, warmup_iters=steps // 3)
    for step, batch in enumerate(itertools.islice(itertools.cycle(batches), steps)):
        schedule.seek(step)
        ours.run(batch)
    return {key: value.to("cpu", torch.float32) for key, value in ours.model.state_dict().items()}
