"""Watching a run on its test sets: losses, scores, pictures and the best weights."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from detlib import distributed
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config
from detlib.config.weights import read_weights
from detlib.data.build import inference_loader
from detlib.data.loader import on_device
from detlib.engine.tester import Scores, Tester
from detlib.inference.step import evaluating
from detlib.utils.devices import seed_device

logger = logging.getLogger(__name__)

_LOSS_BATCHES = 64
_HEADLINES = {"box_proposal": "AR@1000", "voc": "mAP"}  # other tasks go by their AP


def validation_period(cfg: Config) -> int:
    solver = cfg.SOLVER
    return solver.TEST_PERIOD or (solver.VALIDATIONS and -(-solver.MAX_ITER // solver.VALIDATIONS))


class Validation:
    """It runs in eval mode and the trainer reseeds each step, so training is left as it was."""

    def __init__(
        self, tester: Tester, checkpointer: DetectronCheckpointer, events: SummaryWriter | None
    ) -> None:
        self.tester, self.checkpointer, self.events = tester, checkpointer, events
        self.cfg = tester.trained.cfg
        self.best = -1.0
        if (path := Path(self.cfg.OUTPUT_DIR, "model_best.pth")).is_file():
            earlier = read_weights(path).entries.get("validation", {})
            if earlier.get("datasets") == self._identity():
                self.best = earlier["score"]

    def run(
        self, iteration: int, output: Path | None, stopping: Callable[[], bool] = lambda: False
    ) -> Scores:
        scores = self.tester.run(output, stopping)
        periodic = validation_period(self.cfg) > 0
        for name, metrics in scores.items():
            values = self._losses(name) if periodic else {}
            for task, by_class in metrics["per_class"].items():
                values |= {f"{task}/{key}": value for key, value in metrics[task].items()}
                values |= {f"{task}_by_class/{key}": value for key, value in by_class.items()}
            if self.events is not None:
                for key, value in values.items():
                    if value >= 0:  # -1: nothing to score
                        self.events.add_scalar(f"{name}/{key}", value, iteration)
                for number, picture in enumerate(self.tester.pictures[name], 1):
                    pixels = np.asarray(picture.reduce(2))
                    self.events.add_image(f"{name}/{number}", pixels, iteration, dataformats="HWC")
        if scores and periodic:
            self._keep_if_best(scores)
        return scores

    def _identity(self) -> list[Any]:
        return [[name, len(dataset)] for name, dataset in self.tester.datasets.items()]

    @torch.no_grad()
    def _losses(self, name: str) -> dict[str, float]:
        """Means over the same batches and the same random draws, every time."""
        model, strategy = self.tester.trained.model, self.tester.trained.strategy
        dataset = self.tester.datasets[name]
        loader = inference_loader(self.cfg, dataset, labelled=True, shard=distributed.shard())
        plans = list(loader.plans())
        loader.plans = lambda: plans[:: len(plans) // _LOSS_BATCHES + 1]
        totals: dict[str, float] = defaultdict(float)
        seed_device(strategy.device, self.cfg.SEED)
        with evaluating(model), strategy.autocast():
            for images, targets, indices in on_device(loader, strategy.device):
                for key, loss in {"images": 1, **model.losses(images, targets)}.items():
                    totals[key] += float(loss) * len(indices)
        parts = [part for part in distributed.all_gather(dict(totals)) if part]
        sums = {key: sum(part[key] for part in parts) for key in parts[0]}
        count = sums.pop("images")
        losses = {"loss": sum(sums.values()) / count} | {k: v / count for k, v in sums.items()}
        logger.info("%s  %s", name, "  ".join(f"{k}: {v:.4f}" for k, v in losses.items()))
        return losses

    def _keep_if_best(self, scores: Scores) -> None:
        score = statistics.mean(
            metrics[task][_HEADLINES.get(task, "AP")]
            for metrics in scores.values()
            for task in metrics["per_class"]
        )
        if score > self.best:
            self.best = score
            logger.info("The best validation score so far: %.4f", score)
            record = {"score": score, "datasets": self._identity()}
            self.checkpointer.save_weights("model_best", validation=record)
