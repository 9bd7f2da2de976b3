"""Running a model over test sets."""

import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detlib import distributed
from detlib.config import Config
from detlib.config.catalog import dataset_names
from detlib.config.resolver import resolve_device
from detlib.data.build import inference_loader, open_datasets
from detlib.data.loader import Batch, on_device
from detlib.engine.cuda import fetch_later
from detlib.engine.encoding import encode_all
from detlib.engine.setup import (
    PathLike,
    TrainedModel,
    choose_strategy,
    find_trained,
    load_trained,
    report_precision,
)
from detlib.engine.steps import evaluating, inference_step
from detlib.errors import DetlibError, NonFiniteError
from detlib.evaluation import check_expected_results, evaluate, image_results
from detlib.evaluation.results import proposal_results
from detlib.files import write_json
from detlib.precision import Strategy
from detlib.structures import BoxList, Detections, Images, unpack_detections

logger = logging.getLogger(__name__)

_MANY_IMAGES = 200


def detect_batches(
    step: Callable[[Images], Detections], strategy: Strategy, batches: Iterable[Batch]
) -> Iterator[tuple[int, BoxList]]:
    """Each image's index and detections, at input scale, on the CPU.

    The device works on one batch while the caller handles the one before.
    """

    def finish(indices: list[int], fetch: Callable[[], Any]) -> Iterable[tuple[int, BoxList]]:
        detections, sizes = fetch()
        try:
            return zip(indices, unpack_detections(detections, sizes.tolist()), strict=True)
        except NonFiniteError as error:
            raise NonFiniteError(
                f"The network's output is NaN or infinite under DTYPE {strategy.name} on "
                f"{strategy.device}. If DTYPE float32 works, the values do not fit this precision."
            ) from error

    pending = None
    for images, _, indices in on_device(batches, strategy.device):
        launched = indices, fetch_later((step(images), images.sizes), strategy.device)
        if pending:
            yield from finish(*pending)
        pending = launched
    if pending:
        yield from finish(*pending)


def _results(trained: TrainedModel, step: Any, dataset: Any, name: str) -> dict[int, Any]:
    """This process's share of a dataset's results, by image index."""
    cfg, strategy = trained.cfg, trained.strategy
    loader = inference_loader(cfg, dataset, shard=distributed.shard())

    def at_original_size() -> Iterator[tuple[int, BoxList]]:
        for index, detections in detect_batches(step, strategy, loader):
            info = dataset.get_img_info(index)
            yield index, detections.resize((info["width"], info["height"]))

    threshold = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
    encode: Any = functools.partial(image_results, mask_threshold=threshold)
    share = len(dataset) // distributed.get_world_size()
    outrun = strategy.device.type == "cuda" and cfg.MODEL.MASK_ON and share >= _MANY_IMAGES
    results = encode_all(
        proposal_results if trained.model.proposals_only else encode,
        at_original_size(),
        loader.workers * outrun,
    )
    hidden = None if distributed.is_main_process() else True
    return dict(iter(tqdm(results, name, share, leave=False, unit="img", disable=hidden)))


def test_datasets(
    trained: TrainedModel, datasets: Sequence[Any], output: Path | None
) -> dict[str, dict[str, Any]]:
    """Metrics by dataset name. With `output`, results go to its `inference/<name>/`."""
    cfg, strategy = trained.cfg, trained.strategy
    precision = report_precision(cfg, trained.model, strategy)
    step = inference_step(cfg, trained.model, strategy)
    scores = {}
    for name, dataset in zip(dataset_names(cfg), datasets, strict=True):
        start = time.perf_counter()
        with evaluating(trained.model):
            results = _results(trained, step, dataset, name)
        results = {
            index: rows for part in distributed.gather(results) for index, rows in part.items()
        }
        if distributed.is_main_process():
            folder = output / "inference" / name if output else None
            metrics = evaluate(cfg, dataset, results, folder)
            scores[name] = {**metrics, "precision": precision}
            rate = len(dataset) / (time.perf_counter() - start)
            logger.info(
                "Tested %d images of %s at %.1f images/s, scoring included",
                len(dataset),
                name,
                rate,
            )
            if folder:
                write_json(folder / "metrics.json", scores[name], indent=2)
                logger.info("Results are in %s", folder)
    return distributed.all_gather(scores)[0]


def final_test(trained: TrainedModel, datasets: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Test, write the results to OUTPUT_DIR, and hold them to `TEST.EXPECTED_RESULTS`."""
    cfg: Config = trained.cfg
    scores = test_datasets(trained, datasets, Path(cfg.OUTPUT_DIR))
    for metrics in scores.values():
        check_expected_results(
            metrics, cfg.TEST.EXPECTED_RESULTS, cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL
        )
    return scores


def test(
    checkpoint: PathLike | None = None,
    config_file: PathLike | None = None,
    overrides: Sequence[Any] = (),
) -> dict[str, dict[str, Any]]:
    """What `detlib test` does. Returns the metrics by dataset name."""
    cfg, weights = find_trained(checkpoint, config_file, overrides)
    if not cfg.DATASETS.TEST:
        raise DetlibError("DATASETS.TEST is empty. Set it to a COCO JSON file or a catalog name.")
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)):
        logger.info("Testing %s", weights.path)
        strategy = choose_strategy(cfg, weights)
        datasets = open_datasets(cfg, is_train=False)
        return final_test(load_trained(cfg, weights, strategy), datasets)
