"""One configuration's step, from the loader to the results, in milliseconds by stage."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from detlib.benchmark import gpu_profile, stage_clock
from detlib.benchmark.ours import Ours
from detlib.data.loader import Batch, Loader
from detlib.evaluation import image_results
from detlib.inference.step import inference_step
from detlib.structures import unpack_detections
from detlib.utils.tensors import map_tensors

ORDER = (
    "waiting for data", "copy in", "backbone", "proposals", "targets", "heads", "backward",
    "gradient reduction", "optimizer", "post-processing", "copy out", "encoding results",
    "GPU idle",
)  # fmt: skip


def loader_ms(loader: Loader) -> float:
    """The loader's own steady time for a batch, once its workers have started."""
    arrivals = [time.perf_counter() for _ in loader]
    started = min(max(1, loader.workers), len(arrivals) - 1)
    return 1000 * (arrivals[-1] - arrivals[started - 1]) / (len(arrivals) - started)


def break_down(
    ours: Ours, batches: Sequence[Batch], row: dict[str, Any], loader: Loader
) -> dict[str, Any]:
    """`stages`, and on a GPU how busy it is. `row` holds `step_ms` and `loader_ms`."""
    device, count = ours.strategy.device, len(batches)
    extras: dict[str, Any] = {}
    clock = stage_clock.StageClock(device)
    if device.type == "cuda":
        _, kernels = gpu_profile.profile_gpu(lambda: [ours.run(batch) for batch in batches], device)
        extras["gpu_busy"] = min(1.0, gpu_profile.busy_ms(kernels) / count / row["step_ms"])
        extras["tensor_core_share"] = gpu_profile.tensor_core_share(kernels)
        spans = gpu_profile.profile_gpu(lambda: _staged_pass(ours, batches, loader, clock), device)
        totals = gpu_profile.kernel_ms_by_stage(*spans)
        totals["GPU idle"] = (1 - extras["gpu_busy"]) * row["step_ms"] * count
        if "encoding results" in clock.seconds:  # This is the host's work.
            totals["encoding results"] = 1000 * clock.seconds["encoding results"]
    else:
        _staged_pass(ours, batches, loader, clock)
        totals = {name: 1000 * seconds for name, seconds in clock.seconds.items()}
    # Workers load during the step, so only what takes longer than the step is waited for.
    hidden = row["step_ms"] if loader.workers else 0.0
    totals["waiting for data"] = count * max(0.0, row["loader_ms"] - hidden)
    return {**extras, "stages": {name: totals[name] / count for name in ORDER if name in totals}}


def _staged_pass(
    ours: Ours, batches: Sequence[Batch], loader: Loader, clock: stage_clock.StageClock
) -> None:
    """The same step, neither scripted nor graphed, so that its parts can be told apart."""
    strategy, device = ours.strategy, ours.strategy.device
    cfg, model = (
        ours.cfg.derive({"MODEL.CUDA_GRAPHS": False, "MODEL.COMPILE": False}),
        ours.written_model,
    )
    if ours.mode == "train":
        step = stage_clock.TimedStep(cfg, model, strategy, together=False)
        step.clock = clock
    else:
        detect = inference_step(cfg, model, strategy)
    on_host = map_tensors(lambda x: x.cpu().pin_memory() if x.is_cuda else x, list(batches))
    with stage_clock.model_stages(clock, model):
        for batch in on_host:
            with clock.stage("copy in"):
                images, targets, indices = map_tensors(
                    lambda x: x.to(device, non_blocking=True), batch
                )
            if ours.mode == "train":
                with clock.stage("heads"):
                    step.run([(images, targets)])
                continue
            with clock.stage("heads"):
                detections = detect(images)
            with clock.stage("copy out"):
                detections = map_tensors(torch.Tensor.cpu, detections)
            with clock.stage("encoding results"):
                found = unpack_detections(detections, batch.images.sizes.tolist())
                for boxes, info in zip(
                    found, map(loader.dataset.get_img_info, indices), strict=True
                ):
                    image_results(boxes.resize((info["width"], info["height"])))
