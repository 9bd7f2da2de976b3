"""A benchmark run: every DTYPE and the peer, on the same batches with the same weights."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detlib import precision
from detlib.benchmark import report, workload
from detlib.benchmark.contender import measure, release_memory
from detlib.benchmark.environment import describe_environment
from detlib.benchmark.ours import Ours, Weights, warm_train
from detlib.benchmark.torchvision_peer import Torchvision, build_model
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config, resolve
from detlib.config.weights import read_weights
from detlib.engine.steps import uses_graphs
from detlib.errors import DetlibError
from detlib.files import write_json
from detlib.modeling import build_detection_model

logger = logging.getLogger(__name__)

_GPU_BATCH_SIZES = {"train": (2, 16), "infer": (1, 8)}
_CPU_BATCH_SIZES = {"train": (2,), "infer": (1,)}
_WARM_BATCH_SIZE = 2


class Options(NamedTuple):
    mode: Sequence[str] = ("train", "infer")
    batch_size: Sequence[int] | None = None
    dtypes: Sequence[str] | None = None
    peer: str | None = None
    json: Path | None = None
    images: int | None = None
    warm_steps: int | None = None


def run_benchmark(cfg: Config, options: Options) -> dict[str, Any]:
    """Print the results, and return what `--json` saves."""
    counts = [*(options.batch_size or ()), *([] if options.images is None else [options.images])]
    if min(counts, default=1) < 1 or (options.warm_steps or 0) < 0:
        raise DetlibError("--batch-size and --images must be above 0, and --warm-steps 0 or more.")
    dtypes = _dtypes(cfg, options)
    dataset = workload.open_dataset(cfg)
    cfg = resolve(cfg)
    device = torch.device(cfg.MODEL.DEVICE)
    on_gpu = device.type == "cuda"
    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)
    images = workload.select_images(cfg, dataset, options.images or (64 if on_gpu else 4))
    graphs = uses_graphs(cfg, precision.build("float32", device))
    weights = _weights(cfg, options, images, graphs)

    rows = []
    for mode in options.mode:
        for size in options.batch_size or (_GPU_BATCH_SIZES if on_gpu else _CPU_BATCH_SIZES)[mode]:
            batches = workload.resident(
                workload.make_loader(cfg, images, mode, size, graphs), device
            )
            for dtype in [*dtypes, *[None] * bool(options.peer)]:
                logger.info("Timing %s: %s at batch %d", dtype or options.peer, mode, size)
                release_memory(device)
                try:
                    rows.append(_row(cfg, weights, dtype, mode, batches))
                except torch.OutOfMemoryError:
                    logger.warning("That does not fit in the GPU's memory, and is left out.")
    report.add_ratios(rows)
    results: dict[str, Any] = {
        "environment": describe_environment(device),
        "images": len(images),
        "rows": rows,
    }
    print(", ".join(f"{name}: {value}" for name, value in results["environment"].items()))
    print(report.rates_table(rows))
    if options.json:
        write_json(options.json, results, indent=2)
    return results


def _row(
    cfg: Config, weights: Weights, dtype: str | None, mode: str, batches: list[Any]
) -> report.Row:
    """Time our `dtype`, or the peer if there is none."""
    size = len(batches[0].indices)
    torch.manual_seed(cfg.SEED)
    contender: Any = (
        Ours(cfg, weights, dtype, mode, size) if dtype else Torchvision(cfg, weights, mode, size)
    )
    return {
        "mode": mode,
        "batch_size": size,
        "library": "detlib" if dtype else "torchvision",
        "dtype": dtype or contender.dtype,
        "observed": contender.observed,
        **measure(contender, batches, torch.device(cfg.MODEL.DEVICE), mode),
    }


def _dtypes(cfg: Config, options: Options) -> list[str]:
    """float32 always runs: it is the baseline of every ratio."""
    default = precision.build(cfg.DTYPE, cfg.MODEL.DEVICE)
    names = options.dtypes
    if not names and cfg.DTYPE != "auto":
        names = [cfg.DTYPE]
    elif not names:
        names = ["float16", default.name] if default.device.type == "cuda" else ["bfloat16"]
    return list(dict.fromkeys(precision.build(n, default.device).name for n in ["float32", *names]))


def _weights(cfg: Config, options: Options, images: workload.Selection, graphs: bool) -> Weights:
    torch.manual_seed(cfg.SEED)
    model, trained = build_detection_model(cfg), False
    if cfg.MODEL.WEIGHT:
        file = read_weights(cfg.MODEL.WEIGHT)
        DetectronCheckpointer(cfg, model).start_from(file)
        trained = any(key.startswith("rpn.") for key in file.tensors)
    weights = model.state_dict()
    if options.peer:
        build_model(cfg, weights)  # fails now if there is no such peer
    device, steps = torch.device(cfg.MODEL.DEVICE), options.warm_steps
    if steps is None:
        steps = 0 if trained else 300 if device.type == "cuda" else 10
    if not steps:
        return weights
    logger.info("Training for %d steps first, so that the model does realistic work", steps)
    loader = workload.make_loader(cfg, images, "train", _WARM_BATCH_SIZE, graphs)
    return warm_train(cfg, weights, workload.resident(loader, device), steps)
