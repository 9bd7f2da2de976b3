"""Whole runs: the stock scripts, their memory, and the Penn-Fudan recipe."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from detlib import engine
from tools.gpu_check.common import STOCK, Result, Setup, Skipped, judged

TOOLS = Path(__file__).resolve().parents[1]
_MOST_MEMORY = 1.25  # With graphs, as a multiple of the memory without.

PENN_FUDAN_RECIPE = {
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 1000,
    "SOLVER.BASE_LR": 0.01,
    "SOLVER.STEPS": (700, 900),
    "SOLVER.WARMUP_ITERS": 200,
    "SOLVER.WARMUP_FACTOR": 0.001,
}


def _train_net(setup: Setup, folder: Path, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Run the script, and return the rows that it logged."""
    overrides = setup.overrides(STOCK, values | {"OUTPUT_DIR": folder})
    script = [sys.executable, str(TOOLS / "train_net.py"), "--config-file", STOCK, "--skip-test"]
    subprocess.run([*script, *overrides], check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def stock(setup: Setup) -> Result:
    folder = setup.folder / "run"
    values: dict[str, float] = {
        "SOLVER.MAX_ITER": setup.steps(600, 40),
        "SOLVER.LOG_PERIOD": setup.steps(20),
    }
    values |= {"SOLVER.WARMUP_ITERS": setup.steps(200)}
    if setup.small:
        values |= {"SOLVER.BASE_LR": 0.02, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16}
    rows = _train_net(setup, folder, values)
    script = [sys.executable, str(TOOLS / "test_net.py"), "--ckpt", str(folder / "model_final.pth")]
    subprocess.run([*script, "MODEL.DEVICE", str(setup.device)], check=True)
    (scores,) = (json.loads(file.read_text()) for file in folder.glob("inference/*/metrics.json"))
    log = (folder / "log.txt").read_text()
    tuned = "Triton kernels, CUDA graphs" in log and "runs instead" not in log
    tuned = tuned and "without CUDA graphs" not in log
    first, last = rows[0]["loss"], statistics.mean(row["loss"] for row in rows[-3:])
    path = "the tuned path" if tuned else "NOT the tuned path"
    return {
        "status": "ok" if last < 0.8 * first and (tuned or setup.small) else "failed",
        "summary": f"loss {first:.2f} to {last:.2f}, box AP {scores['bbox']['AP']:.3f}, on {path}",
        "losses": [row["loss"] for row in rows],
        "scores": {task: scores[task] for task in ("bbox", "segm")},
    }


def memory(setup: Setup) -> Result:
    """Several shapes and a validation, because those are what could run beside the graphs."""
    values: dict[str, Any] = {"SOLVER.MAX_ITER": setup.steps(80), "SOLVER.IMS_PER_BATCH": 4}
    values |= {"SOLVER.TEST_PERIOD": setup.steps(50, 1)}
    if not setup.small:
        values |= {"INPUT.MIN_SIZE_TRAIN": (640, 800)}
    reserved: list[Any] = []
    for graphs in (True, False):
        folder = setup.folder / f"graphs_{graphs}"
        row = _train_net(setup, folder, values | {"MODEL.CUDA_GRAPHS": graphs})[-1]
        reserved.append(row.get("reserved_mib"))
    if setup.device.type != "cuda":
        return {"summary": "both runs end; only a GPU reserves memory"}
    ratio = reserved[0] / reserved[1]
    return {
        "status": "ok" if ratio <= _MOST_MEMORY else "missed",
        "summary": f"{reserved[0]} MiB with graphs, {ratio:.2f}x that without (at most 1.25x)",
        "reserved_mib": {"graphs": reserved[0], "eager": reserved[1]},
    }


def penn_fudan(setup: Setup) -> Result:
    if setup.reference is None or not (setup.weights or setup.small):
        raise Skipped("it needs --data, and ImageNet weights in the hub's cache or in --weights")
    folder = setup.reference / "data" / "pennfudan"
    values = PENN_FUDAN_RECIPE | {"SOLVER.MAX_ITER": setup.steps(1000)}
    values |= {"DATASETS.TRAIN": folder / "train.json", "DATASETS.TEST": folder / "val.json"}
    start = time.perf_counter()
    scores = engine.train(setup.config(STOCK, values))["val"]
    measured = {"box AP": 100 * scores["bbox"]["AP"], "mask AP": 100 * scores["segm"]["AP"]}
    measured["seconds"] = time.perf_counter() - start
    return judged(measured, {"box AP": 62.5, "mask AP": 62}, setup)
