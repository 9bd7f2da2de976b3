"""Scoring a model on test sets."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from detlib import distributed
from detlib.config import Config
from detlib.config.catalog import dataset_entries, dataset_names
from detlib.data.build import inference_loader
from detlib.data.from_config import open_datasets
from detlib.engine.encoding import encode_all
from detlib.errors import DetlibError
from detlib.evaluation import check_expected_results, evaluate, image_results
from detlib.evaluation.results import proposal_results
from detlib.inference.batching import detect_batches
from detlib.inference.loading import (
    TrainedModel,
    choose_strategy,
    find_trained,
    load_trained,
    report_precision,
)
from detlib.inference.result import Prediction
from detlib.inference.step import evaluating, inference_step
from detlib.structures import BoxList
from detlib.utils.devices import resolve_device
from detlib.utils.files import PathLike, write_json
from detlib.visualization.dataset_samples import labelled_picture, save_picture, spread

logger = logging.getLogger(__name__)

_MANY_IMAGES = 200
_PICTURES = 8
_LEAST_SCORE_DRAWN = 0.5

Scores = dict[str, dict[str, Any]]  # metrics by dataset name


class Tester:
    """Scores a model, as often as it changes. Every process must call it."""

    def __init__(
        self, trained: TrainedModel, datasets: Sequence[Any], precision: dict[str, str]
    ) -> None:
        """`precision` is what `report_precision` returned."""
        self.trained, cfg = trained, trained.cfg
        self.datasets = {
            "_".join(filter(None, [name, getattr(dataset, "part", "")])): dataset
            for name, dataset in zip(dataset_names(cfg), datasets, strict=True)
        }
        self.pictures: dict[str, list[Image.Image]] = {}  # of the last run
        self._precision = precision
        self._step = inference_step(cfg, trained.model, trained.strategy)

    def run(self, output: Path | None, stopping: Callable[[], bool] = lambda: False) -> Scores:
        """With `output`, results go to its `inference/<name>/`. Once `stopping()`, none come."""
        scores = {}
        for name, dataset in self.datasets.items():
            start = time.perf_counter()
            with evaluating(self.trained.model):
                results, samples = self._detect(name, stopping)
            if distributed.any_rank(stopping()):
                return {}
            results = {i: rows for part in distributed.gather(results) for i, rows in part.items()}
            if not distributed.is_main_process():
                continue
            folder = output / "inference" / name if output else None
            metrics = evaluate(self.trained.cfg, dataset, results, folder)
            scores[name] = {**metrics, "precision": self._precision}
            rate = len(dataset) / (time.perf_counter() - start)
            logger.info(
                "Tested %d images of %s at %.1f images/s, scoring included",
                len(dataset),
                name,
                rate,
            )
            if folder:
                write_json(folder / "metrics.json", scores[name], indent=2)
            self.pictures[name] = [labelled_picture(dataset, i, p) for i, p in samples.items()]
            if folder:
                for number, picture in enumerate(self.pictures[name], 1):
                    save_picture(picture, folder / "pictures" / f"{number}.jpg")
                logger.info("Results and pictures are in %s", folder)
        return distributed.all_gather(scores)[0]

    def _detect(
        self, name: str, stopping: Callable[[], bool]
    ) -> tuple[dict[int, Any], dict[int, Prediction]]:
        """This process's share of a dataset's results, and a few to draw, by image index."""
        trained, dataset = self.trained, self.datasets[name]
        cfg, strategy = trained.cfg, trained.strategy
        loader = inference_loader(cfg, dataset, shard=distributed.shard())
        threshold = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
        share = sum(len(plan.indices) for plan in loader.plans())
        drawn, samples = spread(share, _PICTURES), {}

        def at_original_size() -> Iterator[tuple[int, BoxList]]:
            batches = itertools.takewhile(lambda _: not stopping(), loader)
            for number, (index, found) in enumerate(detect_batches(self._step, strategy, batches)):
                info = dataset.get_img_info(index)
                found = found.resize((info["width"], info["height"]))
                if number in drawn:
                    prediction = Prediction(found, trained.classes, threshold)
                    samples[index] = prediction.above(_LEAST_SCORE_DRAWN)
                yield index, found

        encode: Any = functools.partial(image_results, mask_threshold=threshold)
        outrun = strategy.device.type == "cuda" and cfg.MODEL.MASK_ON and share >= _MANY_IMAGES
        results = encode_all(
            proposal_results if trained.model.proposals_only else encode,
            at_original_size(),
            loader.workers * outrun,
        )
        hidden = None if distributed.is_main_process() else True
        bar = tqdm(results, name, share, leave=False, unit="img", disable=hidden)
        return dict(iter(bar)), samples


def as_expected(cfg: Config, scores: Scores) -> Scores:
    """`scores`, if they meet `TEST.EXPECTED_RESULTS`."""
    for metrics in scores.values():
        check_expected_results(
            metrics, cfg.TEST.EXPECTED_RESULTS, cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL
        )
    return scores


def test(
    checkpoint: PathLike | None = None,
    config_file: PathLike | None = None,
    overrides: Sequence[Any] = (),
) -> Scores:
    """What `detlib test` does. Returns the metrics by dataset name."""
    cfg, weights = find_trained(checkpoint, config_file, overrides)
    if not dataset_entries(cfg, is_train=False):
        raise DetlibError("DATASETS.TEST is empty. Set it to a COCO JSON file or a catalog name.")
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)):
        logger.info("Testing %s", weights.path)
        strategy = choose_strategy(cfg, weights)
        datasets = open_datasets(cfg, is_train=False)
        trained = load_trained(cfg, weights, strategy)
        tester = Tester(trained, datasets, report_precision(trained.cfg, trained.model, strategy))
        return as_expected(cfg, tester.run(Path(cfg.OUTPUT_DIR)))
