"""One sentence that names the bottleneck and what to change."""

from collections.abc import Sequence
from typing import Any

from detlib.benchmark.report import Row

# The share of a step from which something other than the network is worth fixing first.
_NOTICEABLE = 0.25

_OVERHEADS = {
    "waiting for data": "raise DATALOADER.NUM_WORKERS, or store smaller images on a faster disk",
    "copy in": "give the GPU a faster bus, or lower the INPUT sizes",
    "gradient reduction": "give each process more images, or use a faster interconnect",
    "post-processing": "raise MODEL.ROI_HEADS.SCORE_THRESH or lower its DETECTIONS_PER_IMG",
    "encoding results": "lower MODEL.ROI_HEADS.DETECTIONS_PER_IMG or raise its SCORE_THRESH",
    "optimizer": "raise the batch size",
}
_NETWORK = {
    "backbone": "lower the INPUT sizes or use a smaller backbone",
    "backward": "lower the INPUT sizes or freeze more with MODEL.BACKBONE.FREEZE_CONV_BODY_AT",
    "proposals": "lower the INPUT sizes or MODEL.RPN's PRE_NMS_TOP_N",
    "targets": "lower the INPUT sizes, which sets the number of anchors",
    "heads": "lower ROI_HEADS.BATCH_SIZE_PER_IMAGE in training or RPN.FPN_POST_NMS_TOP_N_TEST",
}


def verdict(rows: Sequence[Row], environment: dict[str, Any]) -> str:
    """Judge the fastest DTYPE of each mode and batch size, and speak of the worst of those."""
    ours = [row for row in rows if "stages" in row]
    if not ours:
        return "Nothing fitted in the GPU's memory: lower --batch-size."
    fastest = {
        (row["mode"], row["batch_size"]): row
        for row in sorted(ours, key=lambda row: row["images_per_second"])
    }
    share, stage, row = max(
        ((*_largest(row, [*_OVERHEADS, "GPU idle"]), row) for row in fastest.values()),
        key=lambda found: found[0],
    )
    if share >= _NOTICEABLE:
        advice = _OVERHEADS.get(stage) or _idle_advice(row, environment)
        stage = "the host, with the GPU idle" if stage == "GPU idle" else stage
        return f"{_setting(row)} the bottleneck is {stage} ({share:.0%} of the time): {advice}."

    row = next(iter(fastest.values()))
    share, stage = _largest(row, list(_NETWORK))
    halves = [r for r in ours if r["observed"] != "float32" and r["mode"] == row["mode"]]
    if halves and row["observed"] == "float32":
        advice = f"16 bits are no faster on this {environment['device']}, so keep float32 and "
    else:
        gain = row.get("vs_float32", 1.0)
        advice = f"use DTYPE {row['dtype']} ({gain:.1f}x float32), then " if halves else ""
    where = f"the network itself, most of all {stage} ({share:.0%} of the time)"
    return f"{_setting(row)} the bottleneck is {where}: {advice}{_NETWORK[stage]}."


def _largest(row: Row, names: Sequence[str]) -> tuple[float, str]:
    stages = row["stages"]
    name = max(names, key=lambda name: stages.get(name, 0.0))
    return stages.get(name, 0.0) / sum(stages.values()), name


def _setting(row: Row) -> str:
    activity = "training" if row["mode"] == "train" else "inference"
    return f"In {activity} at batch {row['batch_size']}"


def _idle_advice(row: Row, environment: dict[str, Any]) -> str:
    if row["graphs"]:
        return "raise the batch size"
    if not environment["kernels"]:
        return (
            "get the Triton kernels to run (the log says why they do not), as CUDA graphs need them"
        )
    if not environment["cuda_graphs"]:
        return "set MODEL.CUDA_GRAPHS True"
    return "CUDA graphs are off for this DTYPE or model (the log says why), so remove that cause"
