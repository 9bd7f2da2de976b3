"""The GPU tests, and graphed steps against eager ones."""

import importlib.util
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from detlib import engine, precision
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config
from detlib.data import make_data_loader
from detlib.graphs.escapes import escaping_ops
from detlib.inference.step import inference_step
from detlib.modeling import build_detection_model
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.structures import pack_images
from detlib.utils.tensors import map_tensors
from tools.gpu_check.common import STOCK, Result, Setup

ROOT = Path(__file__).resolve().parents[2]
_TOLERANCE = 0.05  # As a share of the value. Sums with atomics differ from run to run.

_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "faster": ("e2e_faster_rcnn_R_50_FPN_1x.yaml", {}),
    "c4": ("e2e_mask_rcnn_R_50_C4_1x.yaml", {}),
    "keypoints": ("e2e_keypoint_rcnn_R_50_FPN_1x.yaml", {}),
    "retinanet": ("retinanet_R-50-FPN_1x.yaml", {}),
    "cascade": (
        "cascade_mask_rcnn_R_50_FPN_1x.yaml",
        {"MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0},
    ),
    "torchvision": (STOCK, {"MODEL.CONVENTIONS": "torchvision", "MODEL.RPN.TWO_CONVS": True}),
    "rpn": ("rpn_R_50_FPN_1x.yaml", {}),
    "group norm": (STOCK, {"MODEL.FPN.USE_GN": True, "MODEL.ROI_MASK_HEAD.USE_GN": True}),
    "batch norm": (STOCK, {"MODEL.BACKBONE.NORM": "batch", "SOLVER.EMA_DECAY": 0.99}),
    "deformable": (STOCK, {"MODEL.RESNETS.STAGE_WITH_DCN": (False, False, False, True)}),
}


def tests(setup: Setup) -> Result:
    chosen = ["tests/graphs/test_recorder.py"] if setup.small else ["-m", "gpu and not accuracy"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *chosen,
    ]
    if importlib.util.find_spec("xdist") and not setup.small:
        command += ["-n", "6"]
    environment = dict(os.environ)
    if setup.reference:
        environment["DETLIB_REFERENCE_DATA"] = str(setup.reference)
    # The output also goes to the log as it comes, in case the time runs out.
    lines = []
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=sys.stdout
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.strip())
    return {
        "status": "failed" if process.returncode else "ok",
        "summary": lines[-1] if lines else "pytest did not start",
        "failures": [line for line in lines if line.startswith(("FAILED", "ERROR"))],
    }


def strategies(setup: Setup) -> Result:
    return _compare_all(
        setup, {name: (STOCK, {"DTYPE": name}) for name in precision.names(training=True)}
    )


def families(setup: Setup) -> Result:
    return _compare_all(setup, _FAMILIES)


def _compare_all(setup: Setup, cases: dict[str, tuple[str, dict[str, Any]]]) -> Result:
    results: dict[str, Any] = {}
    for name, (file, values) in cases.items():
        try:
            results[name] = _compare(setup, file, values)
        except Exception as error:
            traceback.print_exc()
            results[name] = {"ok": False, "error": repr(error)[:500]}
        print(name, results[name], flush=True)
    failed = [name for name, result in results.items() if not result["ok"]]
    summary = f"wrong: {', '.join(failed)}" if failed else f"all {len(results)} equal eager steps"
    return {"status": "failed" if failed else "ok", "summary": summary, "cases": results}


def _compare(setup: Setup, file: str, values: dict[str, Any]) -> dict[str, Any]:
    values = values | {"SOLVER.MAX_ITER": setup.steps(8, 1), "SOLVER.WARMUP_FACTOR": 0.01}
    values |= {"DATALOADER.ASPECT_RATIO_GROUPING": False, "DATALOADER.NUM_WORKERS": 0}
    if not setup.small:
        values |= {"INPUT.MIN_SIZE_TRAIN": 416, "INPUT.MAX_SIZE_TRAIN": 640}
    cfg = engine.settle(setup.config(file, values))
    batches = [batch[:2] for batch in make_data_loader(cfg)]
    graphed, replays, capturable = _run(cfg, batches)
    eager, _, _ = _run(cfg.derive({"MODEL.CUDA_GRAPHS": False}), batches)
    error = ((graphed - eager).abs() / eager.abs().clamp(min=0.1)).max().item()
    escapes = any(cfg.MODEL.RESNETS.STAGE_WITH_DCN) and escaping_ops()
    must_replay = capturable and not escapes and not setup.small
    return {
        "ok": error <= _TOLERANCE and (min(replays) > 0 or not must_replay),
        "largest_difference": error,
        "replays": replays,
        "loss": graphed[len(batches) - 1].item(),
    }


def _run(cfg: Config, batches: list[Any]) -> tuple[torch.Tensor, list[int], bool]:
    """Each step's loss and then each batch's best score; and how often graphs were replayed."""
    strategy = precision.build(cfg.DTYPE, cfg.MODEL.DEVICE)
    torch.manual_seed(0)
    model = build_detection_model(cfg).to(strategy.device)
    DetectronCheckpointer(cfg, model).load(cfg.MODEL.WEIGHT)
    optimizer = make_optimizer(cfg, model)
    make_lr_scheduler(cfg, optimizer)
    model = strategy.prepare(model, optimizer)
    step, values = engine.TrainStep(cfg, model, strategy), []
    for number, (images, targets) in enumerate(batches):
        torch.manual_seed(number)
        values.append(torch.stack(list(step(images, targets).values())).sum())
    detect = inference_step(cfg, model.eval(), strategy)
    for images, _ in batches:
        on_device = map_tensors(lambda x: x.to(strategy.device), pack_images(images))
        values.append(detect(on_device).scores.max())
    replays = [step.gradients.replays, step.update.replays, detect.replays]
    return torch.stack(values).cpu(), replays, strategy.capturable
