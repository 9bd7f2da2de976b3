"""Running a model over a test set, and turning its detections into result rows."""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from detlib import distributed
from detlib.config.families import conventions_of, merge_rules
from detlib.data.build import inference_loader
from detlib.data.loader import Loader
from detlib.engine.result_folder import PICTURES
from detlib.errors import BadImage
from detlib.evaluation import image_results
from detlib.evaluation.results import panoptic_results, proposal_results
from detlib.formats.images import to_tensor
from detlib.graphs import GraphRunner
from detlib.inference.batching import detect_batches
from detlib.inference.loading import TrainedModel
from detlib.inference.pipeline import Pipeline
from detlib.inference.result import Prediction
from detlib.structures import BoxList
from detlib.utils.parallel import ordered_map
from detlib.visualization.dataset_samples import spread

_MANY_IMAGES = 200
_WAITING = 256  # This many images bound the memory that unencoded masks hold.


def detect_dataset(
    trained: TrainedModel, step: GraphRunner, name: str, dataset: Any, stopping: Callable[[], bool]
) -> tuple[dict[int, Any], dict[int, Prediction]]:
    """This process's share of a dataset's results, and a few to draw, by image index."""
    cfg, strategy = trained.cfg, trained.strategy
    loader = inference_loader(cfg, dataset, shard=distributed.shard())
    threshold, rules = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD, merge_rules(cfg)
    share = sum(len(plan.indices) for plan in loader.plans())
    drawn, samples = spread(share, PICTURES), {}

    def at_original_size() -> Iterator[tuple[int, BoxList]]:
        for number, (index, found) in enumerate(_detections(trained, step, loader)):
            if stopping():
                return
            info = dataset.get_img_info(index)
            found = found.resize((info["width"], info["height"]))
            if number in drawn:
                samples[index] = Prediction(found, trained.classes, threshold, rules=rules)
            yield index, found

    encode: Any = functools.partial(image_results, mask_threshold=threshold)
    if rules is not None and getattr(dataset, "stuff", None):
        encode = functools.partial(panoptic_results, mask_threshold=threshold, rules=rules)
    outrun = strategy.device.type == "cuda" and cfg.MODEL.MASK_ON and share >= _MANY_IMAGES
    results = encode_all(
        proposal_results if trained.model.proposals_only else encode,
        at_original_size(),
        loader.workers if outrun else 0,
    )
    hidden = None if distributed.is_main_process() else True
    bar = tqdm(results, name, share, leave=False, unit="img", disable=hidden)
    return dict(iter(bar)), samples


def _detections(
    trained: TrainedModel, step: GraphRunner, loader: Loader
) -> Iterator[tuple[int, BoxList]]:
    if not trained.cfg.TEST.TILE:
        yield from detect_batches(step, trained.strategy, loader, conventions_of(trained.cfg))
        return
    indices = [index for plan in loader.plans() for index in plan.indices]
    pipeline = Pipeline(trained.cfg, step, trained.strategy)
    outcomes = pipeline(
        indices,
        lambda index: to_tensor(loader.dataset[index][0]),
        name_of=lambda _, index: loader.dataset.get_img_info(index)["file_name"],
    )
    for index, found in zip(indices, outcomes, strict=True):
        if isinstance(found, BadImage):
            raise found
        yield index, found


def _encode(function: Callable[[BoxList], Any], item: tuple[int, bytes]) -> tuple[int, Any]:
    return item[0], function(pickle.loads(item[1]))


def encode_all(
    function: Callable[[BoxList], Any], found: Iterable[tuple[int, BoxList]], workers: int
) -> Iterator[tuple[int, Any]]:
    """`function` of each image's detections, in order, and in workers if the device outruns one."""
    if not workers:
        yield from ((index, function(detections)) for index, detections in found)
        return
    # They are pickled here, or torch would give each small tensor its own shared-memory file.
    pickled = ((index, pickle.dumps(detections)) for index, detections in found)
    with ProcessPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield from ordered_map(pool, functools.partial(_encode, function), pickled, _WAITING)
