"""The benchmark beside torchvision, the predictor's latency, and the costliest kernels."""

import collections
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from detlib import Predictor, engine
from detlib.benchmark import Options, gpu_profile, run_benchmark, workload
from detlib.benchmark.ours import Ours
from detlib.config.weights import read_weights
from detlib.formats.images import to_tensor
from detlib.inference.step import uses_graphs
from tools.gpu_check.common import STOCK, Result, Setup, judged

_TARGETS = {"train 16": 4.5, "train 2": 4.0, "infer 1": 4.5, "infer 8": 3.6, "16 bits": 1.7}
_KERNELS_LISTED = 30


def _trained(setup: Setup) -> Path:
    """Weights that do realistic work: those of the `stock` part if it has run, or else new ones."""
    checkpoint = setup.work / "stock" / "run" / "model_final.pth"
    if not checkpoint.is_file():
        values = {"SOLVER.MAX_ITER": setup.steps(200), "SOLVER.WARMUP_ITERS": 100}
        engine.train(setup.config(STOCK, values), skip_test=True)
        checkpoint = setup.folder / "run" / "model_final.pth"
    return checkpoint


def benchmark(setup: Setup) -> Result:
    """Each figure is our bfloat16 over the fastest that torchvision is, in any dtype."""
    options = Options(dtypes=["bfloat16"], peer="torchvision")
    values: dict[str, Any] = {"SOLVER.IMS_PER_BATCH": 16, "SOLVER.BASE_LR": 0.02}
    if setup.small:
        options = Options(["infer"], [1], ["float32"], "torchvision", images=1, warm_steps=0)
    else:
        values["MODEL.WEIGHT"] = _trained(setup)
    results = run_benchmark(setup.config(STOCK, values, narrow=False), options)
    rates: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for row in results["rows"]:
        setting, name = f"{row['mode']} {row['batch_size']}", f"{row['library']} {row['dtype']}"
        rates[setting][name] = row["images_per_second"]
    measured = {}
    for setting, by_name in rates.items():
        peer = max(rate for name, rate in by_name.items() if name.startswith("torchvision"))
        measured[setting] = by_name.get("detlib bfloat16", by_name["detlib float32"]) / peer
    if largest := rates.get("train 16"):
        measured["16 bits"] = largest["detlib bfloat16"] / largest["detlib float32"]
    targets = {name: target for name, target in _TARGETS.items() if name in measured}
    return judged(measured, targets, setup) | {"rows": results["rows"]}


def latency(setup: Setup) -> Result:
    """From an image in memory to boxes on the host, and to encoded masks."""
    predictor = Predictor(_trained(setup), device=setup.device)
    image = to_tensor(workload.open_dataset(predictor.cfg)[0][0])
    times: dict[str, list[float]] = {"boxes": [], "encoded masks": []}
    for _ in range(setup.steps(105, 7)):
        start = time.perf_counter()
        found = predictor(image)
        times["boxes"].append(1000 * (time.perf_counter() - start))
        found.to_json()
        times["encoded masks"].append(1000 * (time.perf_counter() - start))
    medians = {name: statistics.median(values[5:]) for name, values in times.items()}
    words = ", ".join(f"{value:.1f} ms to {name}" for name, value in medians.items())
    return {
        "summary": f"{words}; {len(found)} detections",
        "median_ms": medians,
        "slowest_ms": max(times["boxes"][5:]),
        "first_call_ms": times["boxes"][0],
        "replays": predictor.step.replays,
    }


def kernels(setup: Setup) -> Result:
    checkpoint = _trained(setup)
    cfg = setup.config(STOCK, {"MODEL.WEIGHT": checkpoint})
    dataset, weights = workload.open_dataset(cfg), read_weights(checkpoint).tensors
    cfg = engine.settle(cfg)
    listed, totals = {}, []
    for mode, size in (("train", 2 if setup.small else 16), ("infer", 1)):
        ours = Ours(cfg, weights, "auto", mode, size)
        images = workload.select_images(cfg, dataset, size)
        loader = workload.make_loader(cfg, images, mode, size, uses_graphs(cfg, ours.strategy))
        batch = workload.resident(loader, setup.device)[0]
        for _ in range(setup.steps(4, 1)):
            ours.run(batch)
        times = _kernel_times(ours, batch, setup.device)
        costliest = sorted(times.items(), key=lambda item: -sum(item[1]))[:_KERNELS_LISTED]
        listed[f"{mode} {size}"] = [
            {"name": name[:160], "ms": round(sum(each), 4), "calls": len(each)}
            for name, each in costliest
        ]
        total, launches = sum(map(sum, times.values())), sum(map(len, times.values()))
        totals.append(f"{mode} {size}: {total:.1f} ms in {launches} launches")
    return {"summary": "; ".join(totals), "costliest": listed}


def _kernel_times(ours: Ours, batch: Any, device: torch.device) -> dict[str, list[float]]:
    """Each launch's milliseconds, by kernel. On a CPU, torch's ops stand in for kernels."""
    times = collections.defaultdict(list)
    if device.type == "cuda":
        for span in gpu_profile.profile_gpu(lambda: ours.run(batch), device)[1]:
            times[span.name].append((span.end - span.start) / 1000)
        return times
    with torch.profiler.profile() as profile:
        ours.run(batch)
    for event in profile.events() or ():
        times[event.name].append(event.self_cpu_time_total / 1000)
    return times
