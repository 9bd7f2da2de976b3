"""Making a checkpoint that runs in 8 bits."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detlib import precision
from detlib.checkpoint import DetectronCheckpointer
from detlib.config.resolver import resolved_with
from detlib.data.build import inference_loader
from detlib.data.from_config import open_datasets
from detlib.data.record import identity_of
from detlib.data.sampling import BatchPlan
from detlib.errors import DetlibError
from detlib.inference.batching import detect_batches
from detlib.inference.loading import find_trained, load_trained
from detlib.inference.step import inference_step
from detlib.utils.files import PathLike
from detlib.utils.outputs import Outputs, fingerprint
from detlib.visualization.dataset_samples import spread

logger = logging.getLogger(__name__)


def calibrate(
    checkpoint: PathLike,
    output: PathLike,
    config_file: PathLike | None = None,
    overrides: Sequence[Any] = (),
    images: int = 32,
) -> None:
    """What `detlib calibrate` does: measure each layer's range on some of `DATASETS.TRAIN`."""
    if images < 1:
        raise DetlibError("--images must be above 0.")
    cfg, weights = find_trained(checkpoint, config_file, [*overrides, "MODEL.DEVICE", "cpu"])
    strategy, datasets = precision.build("int8", "cpu"), open_datasets(cfg, is_train=True)
    path = Path(output).expanduser()
    outputs = Outputs(path.parent)
    outputs.claim({path.name: fingerprint(weights.identity, list(map(identity_of, datasets)))})

    trained = load_trained(cfg, weights, strategy, calibrating=True)
    plain = resolved_with(trained.cfg, {"TEST.BBOX_AUG.ENABLED": False})
    step, count = inference_step(plain, trained.model, strategy), 0
    with strategy.calibrating():
        for dataset in datasets:
            loader = inference_loader(plain, dataset)
            plans = [BatchPlan([i], [i]) for i in spread(len(dataset), -(-images // len(datasets)))]
            loader.plans = plans.copy
            found = detect_batches(step, strategy, loader)
            count += sum(1 for _ in tqdm(found, total=len(plans), unit="img", disable=None))

    trained.cfg.sources.trained_on = weights.data
    checkpointer = DetectronCheckpointer(trained.cfg, trained.model, strategy=strategy)
    file, iteration = io.BytesIO(), weights.entries.get("iteration", 0)
    checkpointer.write(
        file, path, iteration=iteration, source=trained.source, threshold=weights.threshold
    )
    outputs.write(path.name, file.getvalue())
    layers = len(strategy.state_dict()["ranges"])
    logger.info("Wrote %s, with the scales of %d convolutions from %d images", path, layers, count)
