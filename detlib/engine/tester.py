"""Scoring a model on test sets."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from detlib import distributed
from detlib.config import Config, resolve
from detlib.config.catalog import dataset_entries, dataset_names, locate_dataset
from detlib.config.classes import training_annotations
from detlib.config.resolver import checked, resolved_with
from detlib.data.build import inference_loader
from detlib.data.from_config import open_datasets, record_training_data
from detlib.data.loader import on_device
from detlib.data.record import describe_test_set, overlap_note
from detlib.engine.detecting import detect_dataset
from detlib.engine.result_folder import ResultFolder
from detlib.errors import DetlibError
from detlib.evaluation import check_expected_results, evaluate
from detlib.evaluation.mistakes import (
    DEFAULT_THRESHOLD,
    Matches,
    best_threshold,
    curve_of,
    summarise,
)
from detlib.evaluation.panoptic import picture_names
from detlib.graphs import GraphRunner
from detlib.inference.loading import (
    TrainedModel,
    choose_strategy,
    find_trained,
    load_trained,
    report_precision,
    settings_id,
)
from detlib.inference.step import evaluating, inference_step, uses_graphs
from detlib.modeling import Detector
from detlib.precision import Strategy, strategy_of
from detlib.precision.float32 import Float32
from detlib.utils.devices import resolve_device, seed_device
from detlib.utils.files import PathLike
from detlib.utils.nested import flatten
from detlib.utils.outputs import fingerprint
from detlib.visualization.dataset_samples import labelled_picture
from detlib.visualization.report import report_page

logger = logging.getLogger(__name__)

_LOSS_BATCHES = 64
_NO_TEST_SET = "DATASETS.TEST is empty. Set it to a COCO JSON file or a catalog name."
_FREE_AFTER_BUILDING = (
    "DATASETS.", "DATALOADER.NUM_WORKERS", "INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "OUTPUT_DIR",
    "PATHS_CATALOG", "TEST.IMS_PER_BATCH", "TEST.BBOX_AUG.", "TEST.EXPECTED", "TEST.KEYPOINT",
    "TEST.TILE",
)  # fmt: skip

Scores = dict[str, dict[str, Any]]  # The metrics, by dataset name.


class Tester:
    """Scores a model that is in memory, as often as it changes. Every process must call it."""

    def __init__(self, cfg: Config, model: Detector, strategy: Strategy | None = None) -> None:
        """By default the strategy is the one that prepared the model, or else none is used."""
        if not dataset_entries(cfg, is_train=False):
            raise DetlibError(_NO_TEST_SET)
        datasets = open_datasets(cfg, is_train=False)
        strategy = strategy or strategy_of(model) or _as_it_is(model)
        self.cfg = cfg = resolve(cfg)
        self.trained = TrainedModel(cfg, strategy, model)
        self.datasets = {
            "_".join(filter(None, [name, getattr(dataset, "part", "")])): dataset
            for name, dataset in zip(dataset_names(cfg), datasets, strict=True)
        }
        specs = [locate_dataset(cfg, entry) for entry in dataset_entries(cfg, is_train=False)]
        # Neither the best weights nor the threshold are chosen by these.
        self.final = {name for name, x in zip(self.datasets, specs, strict=True) if x.is_final}
        self.threshold: float | None = None  # It gave the best F1 in the last run.
        self._validated: list[Matches] = []
        self.sources = {name: describe_test_set(cfg, x) for name, x in self.datasets.items()}
        self.pictures: dict[str, list[Image.Image]] = {}  # They are those of the last run.
        self.precision = report_precision(cfg, strategy)
        self._step = inference_step(cfg, model, strategy)
        # With a limit of 0 it captures nothing, but works in the graphs' memory.
        graphs = uses_graphs(cfg, strategy)
        self._losses = GraphRunner(model.losses, strategy.device, enabled=graphs, limit=0)

    def run(
        self,
        output: Path | None = None,
        stopping: Callable[[], bool] = lambda: False,
        final: bool = True,
    ) -> Scores:
        """With `output`, results go to its `inference/<name>/`. Once `stopping()`, none come.

        Unless `final`, a dataset's own `test` split is left for later.
        """
        scores, failure = {}, None
        self.threshold, self._validated = None, []
        for name, dataset in self.datasets.items():
            if name in self.final and not final:
                continue
            start = time.perf_counter()
            with evaluating(self.trained.model):
                results, samples = detect_dataset(self.trained, self._step, name, dataset, stopping)
            if distributed.any_rank(stopping()):
                return {}
            results = {i: rows for part in distributed.gather(results) for i, rows in part.items()}
            if not distributed.is_main_process():
                continue
            folder = self._folder(name, output) if output else None
            scores[name], matches = self._score(name, results, folder)
            rate = len(dataset) / (time.perf_counter() - start)
            logger.info(
                "Tested %d images of %s at %.1f images/s, scoring included",
                len(dataset),
                name,
                rate,
            )
            least = scores[name]["mistakes"]["threshold"] if matches else DEFAULT_THRESHOLD
            self.pictures[name] = [
                labelled_picture(dataset, index, found.above(least))
                for index, found in samples.items()
            ]
            if folder:
                folder.finish(scores[name], self.pictures[name])
                folder.write_report(report_page(name, dataset, scores[name], matches))
                failure = failure or folder.failure
        scores, failure = distributed.all_gather((scores, failure))[0]
        if failure:
            raise DetlibError(f"{failure} Set OUTPUT_DIR to a folder that can be written to.")
        return scores

    @torch.no_grad()
    def losses(self, name: str) -> dict[str, float]:
        """Means over the same batches of a dataset and the same random draws, every time."""
        model, strategy = self.trained.model, self.trained.strategy
        shard = distributed.shard()
        loader = inference_loader(self.cfg, self.datasets[name], labelled=True, shard=shard)
        plans = list(loader.plans())
        loader.plans = lambda: plans[:: len(plans) // _LOSS_BATCHES + 1]
        sums: Counter[str] = Counter()
        count = 0
        seed_device(strategy.device, self.cfg.SEED)
        with evaluating(model), strategy.autocast():
            for images, targets, indices in on_device(loader, strategy.device):
                losses = self._losses(images, targets)
                sums.update({key: float(loss) * len(indices) for key, loss in losses.items()})
                count += len(indices)
        totals: Counter[str] = Counter()
        for part in distributed.all_gather(sums):
            totals.update(part)
        count = sum(distributed.all_gather(count))
        means = {key: total / count for key, total in totals.items()}
        means["loss"] = sum(means.values())
        logger.info("%s  %s", name, "  ".join(f"{k}: {v:.4f}" for k, v in means.items()))
        return means

    def _folder(self, name: str, output: Path) -> ResultFolder:
        dataset = self.datasets[name]
        return ResultFolder(
            output / "inference" / name,
            self.trained.source | self.sources[name],
            fingerprint(settings_id(self.cfg), self.precision),
            picture_names(dataset) if getattr(dataset, "stuff", ()) else (),
        )

    def _score(
        self, name: str, results: dict[int, Any], folder: ResultFolder | None
    ) -> tuple[dict[str, Any], Matches | None]:
        source, write = self.trained.source | self.sources[name], folder.write if folder else None
        found: list[Matches] = []
        metrics = evaluate(
            self.cfg, self.datasets[name], results, write, overlap_note(source), found.append
        )
        metrics |= {"precision": self.precision, "source": source}
        if not found:
            return metrics, None
        chosen = self.trained.threshold
        if name in self.final:
            chosen = self.threshold if chosen is None else chosen
        elif getattr(self.datasets[name], "part", "") != "trained_on":
            self._validated += found
            self.threshold = best_threshold(curve_of(self._validated))
        summary = metrics["mistakes"] = summarise(found[0], chosen)
        counts = found[0].above(summary["threshold"]).counts()
        listed = "  ".join(f"{key}: {count}" for key, count in counts.items())
        logger.info("At the threshold %g  %s", summary["threshold"], listed)
        return metrics, found[0]


def _as_it_is(model: nn.Module) -> Strategy:
    """A strategy that changes nothing, for a model that none has prepared."""
    strategy = Float32(next(model.parameters()).device)
    strategy.prepare(model)
    return strategy


def as_expected(cfg: Config, scores: Scores) -> Scores:
    """`scores`, if they meet `TEST.EXPECTED_RESULTS`."""
    for metrics in scores.values():
        check_expected_results(
            metrics, cfg.TEST.EXPECTED_RESULTS, cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL
        )
    return scores


def test(
    checkpoint: PathLike | Detector | None = None,
    config_file: PathLike | None = None,
    overrides: Sequence[Any] = (),
) -> Scores:
    """What `detlib test` does. Returns the metrics by dataset name.

    A model that is in memory is scored by the config that built it, and writes no files unless
    the overrides name an OUTPUT_DIR.
    """
    if isinstance(checkpoint, nn.Module):
        return _test_in_memory(checkpoint, config_file, overrides)
    cfg, weights = find_trained(checkpoint, config_file, overrides)
    if not dataset_entries(cfg, is_train=False):
        raise DetlibError(_NO_TEST_SET)
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)):
        logger.info("Testing %s", weights.path)
        strategy = choose_strategy(cfg, weights)
        open_datasets(cfg, is_train=False)  # What is wrong with them shows before a model is built.
        trained = load_trained(cfg, weights, strategy)
        del weights
        tester = Tester(trained.cfg, trained.model)
        tester.trained = trained
        return as_expected(cfg, tester.run(Path(cfg.OUTPUT_DIR)))


def _test_in_memory(model: Detector, config_file: Any, overrides: Sequence[Any]) -> Scores:
    if config_file is not None or not hasattr(model, "cfg"):
        raise DetlibError(
            "A model in memory must come from build_detection_model, and takes no config file."
        )
    keys = list(overrides[::2])
    if fixed := [key for key in keys if not key.startswith(_FREE_AFTER_BUILDING)]:
        raise DetlibError(f"{fixed[0]} cannot be changed for a model that is already built.")
    cfg = model.cfg.derive()
    cfg.merge_from_list(overrides)
    values = flatten(checked(cfg))
    cfg = resolved_with(model.cfg, {key: values[key] for key in keys})
    if not cfg.sources.trained_on and training_annotations(model.cfg):
        # No checkpoint says what this model has seen, but the config that built it does.
        record_training_data(model.cfg, open_datasets(model.cfg, True), open_datasets(cfg, False))
    output = Path(cfg.OUTPUT_DIR) if "OUTPUT_DIR" in keys else None
    return as_expected(cfg, Tester(cfg, model).run(output))
