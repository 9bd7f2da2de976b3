"""A benchmark run: every DTYPE and the peer, on the same batches with the same weights."""

import json
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detlib import distributed, precision
from detlib.benchmark import report, workload
from detlib.benchmark.baseline import compare, read_baseline
from detlib.benchmark.environment import describe_environment
from detlib.benchmark.ours import Weights, warm_train, with_detections
from detlib.benchmark.setting import Setting
from detlib.benchmark.time_by_stage import ORDER
from detlib.benchmark.torchvision_model import build_model
from detlib.benchmark.verdict import verdict
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config, resolve
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.inference.step import uses_graphs
from detlib.modeling import build_detection_model
from detlib.utils.devices import resolve_device
from detlib.utils.nested import flatten
from detlib.utils.outputs import Outputs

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
    baseline: Path | None = None
    chart: Path | None = None
    images: int | None = None
    warm_steps: int | None = None


def run_benchmark(cfg: Config, options: Options) -> dict[str, Any]:
    """Print the results, and return what `--json` saves."""
    counts = list(options.batch_size or ())
    if options.images is not None:
        counts.append(options.images)
    if min(counts, default=1) < 1 or (options.warm_steps or 0) < 0:
        raise DetlibError("--batch-size and --images must be above 0, and --warm-steps 0 or more.")
    earlier = read_baseline(options.baseline) if options.baseline else None
    if options.chart:
        from detlib.benchmark import chart

        chart.check_chart_path(options.chart)
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)):
        saved = [x for x in (options.json, options.chart) if x and distributed.is_main_process()]
        for path in saved:
            Outputs(path.parent, moves="results").check({path.name: ""})
        results = _measure_all(cfg, options)
        if not distributed.is_main_process():
            return results
    rows, environment = results["rows"], results["environment"]
    if options.json:
        _save(options.json, (json.dumps(results, indent=2) + "\n").encode())
    if options.chart and rows:
        _save(options.chart, chart.draw_chart(rows, environment["device"], options.chart.suffix))
    parts = [", ".join(f"{name}: {value}" for name, value in environment.items())]
    parts += [
        report.rates_table(rows),
        report.stages_table(rows, ORDER),
        *report.scaling_lines(rows),
    ]
    if earlier:
        parts.append(compare(earlier, results))
    print("", *parts, results["verdict"], sep="\n\n")
    return results


def _save(path: Path, contents: bytes) -> None:
    """No two timings are the same, so an earlier file is always moved aside."""
    outputs = Outputs(path.parent, moves="results")
    outputs.claim({path.name: uuid.uuid4().hex})
    outputs.write(path.name, contents)


def _measure_all(cfg: Config, options: Options) -> dict[str, Any]:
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
    if "infer" in options.mode:
        cfg = with_detections(cfg, weights, images, graphs)

    rows = []
    for mode in options.mode:
        for size in options.batch_size or (_GPU_BATCH_SIZES if on_gpu else _CPU_BATCH_SIZES)[mode]:
            setting = Setting(cfg, weights, images, mode, size, graphs)
            peer_dtypes = set()
            for strategy in (precision.build(dtype, device) for dtype in dtypes):
                if mode == "train" and not strategy.trains:
                    continue
                logger.info("Timing %s: %s at batch %d", strategy.name, mode, size)
                rows += setting.measure(strategy.name)
                computes_in = str(strategy.dtype).removeprefix("torch.")
                if options.peer and computes_in not in peer_dtypes and strategy.trains:
                    logger.info("Timing %s in %s", options.peer, computes_in)
                    rows += setting.measure(computes_in, peer=True)
                    peer_dtypes.add(computes_in)
    report.add_ratios(rows)
    environment = describe_environment(device) | {"cuda_graphs": graphs}
    return {
        "environment": environment,
        "config": flatten(cfg),
        "images": len(images),
        "rows": rows,
        "verdict": verdict(rows, environment),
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
        file = read_weights(cfg.MODEL.WEIGHT, cfg)
        DetectronCheckpointer(cfg, model).start_from(file)
        trained = file.is_detlib or any(key.startswith("rpn.") for key in file.tensors)
    weights = model.state_dict()
    if options.peer:
        build_model(cfg, weights)  # This fails now if there is no such peer.
    device, steps = torch.device(cfg.MODEL.DEVICE), options.warm_steps
    if steps is None:
        steps = 0 if trained else 300 if device.type == "cuda" else 10
    if not steps:
        return weights
    logger.info("Training for %d steps first, so that the model does realistic work", steps)
    loader = workload.make_loader(cfg, images, "train", _WARM_BATCH_SIZE, graphs)
    return warm_train(cfg, weights, workload.resident(loader, device), steps)
