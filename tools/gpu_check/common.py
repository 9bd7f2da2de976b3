"""What every part works with: the device, the data, the weights and the configs."""

import argparse
import importlib
import json
import logging
from pathlib import Path
from typing import Any

import torch

from detlib import engine
from detlib.benchmark.environment import describe_environment
from detlib.config import Config
from detlib.demo.shapes import write_shapes
from detlib.errors import DetlibError
from detlib.pretrained.download import locate_weights
from detlib.utils.devices import resolve_device

STOCK = "e2e_mask_rcnn_R_50_FPN_1x.yaml"
Result = dict[str, Any]

# torchvision has no narrower model to compare with, so a small run is shallow instead.
_SMALL = {
    "INPUT.MIN_SIZE_TRAIN": 64,
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.RPN.PRE_NMS_TOP_N_TRAIN": 50,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 5,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 5,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 2,
}
_NARROW = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16,
    "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": 16,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": 16,
    "MODEL.GROUP_NORM.NUM_GROUPS": 2,
}
# No trained norm keeps the values of a network with random weights small.
_UNTRAINED = {"MODEL.WEIGHT": "", "INPUT.PIXEL_STD": [1000] * 3, "SOLVER.CLIP_GRAD_NORM": 5}


class Skipped(Exception):
    """The part needs something that is not there."""


class Setup:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.small: bool = options.small
        self.device = resolve_device("cpu" if self.small else "cuda")
        self.reference = Path(options.data) if options.data else None
        self.work, self.folder = options.work, options.work / name
        self.weights = "" if self.small else options.weights or _cached_weights()

    def labels(self, keypoints: bool = False) -> str:
        """Real photographs where they are to be had, and else generated shapes."""
        name = "person_keypoints.json" if keypoints else "instances.json"
        if self.reference is not None and not self.small:
            return str(self.reference / "data" / "coco_sample" / name)
        path = write_shapes(self.folder / "data", "shapes", 8 if self.small else 64, seed=0)
        if keypoints:
            contents = json.loads(path.read_text())
            contents["categories"][0]["keypoints"] = ["centre"]
            for row in contents["annotations"]:
                x, y, width, height = row["bbox"]
                row["keypoints"] = [x + width / 2, y + height / 2, 2]
            path = path.with_name("keypoints_shapes.json")
            path.write_text(json.dumps(contents))
        return str(path)

    def overrides(self, file: str, values: dict[str, Any], narrow: bool = True) -> list[str]:
        """KEY VALUE pairs that run a shipped config on this machine's data, at batch 2."""
        plain = engine.load_config(file)
        labels = self.labels(plain.MODEL.KEYPOINT_ON)
        settings = {"DATASETS.TRAIN": labels, "DATASETS.TEST": labels, "MODEL.DEVICE": self.device}
        settings |= {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 0, "OUTPUT_DIR": self.folder / "run"}
        settings |= {"SOLVER.IMS_PER_BATCH": 2, "SOLVER.BASE_LR": 0.0025}
        settings |= {"MODEL.WEIGHT": self.weights} if self.weights else _UNTRAINED
        if self.small:
            body = plain.MODEL.BACKBONE.CONV_BODY
            settings |= _SMALL | {"MODEL.BACKBONE.CONV_BODY": body.replace("R-50", "R-14")}
            if narrow:
                settings |= _NARROW
                settings["MODEL.RESNETS.BACKBONE_OUT_CHANNELS"] = 64 if "C4" in body else 16
        return [str(item) for pair in (settings | values).items() for item in pair]

    def config(self, file: str, values: dict[str, Any], narrow: bool = True) -> Config:
        return engine.load_config(file, self.overrides(file, values, narrow))

    def steps(self, full: int, small: int = 2) -> int:
        return small if self.small else full


def _cached_weights() -> str:
    try:
        return str(locate_weights(engine.load_config(STOCK).MODEL.WEIGHT))
    except DetlibError:
        return ""


def judged(measured: dict[str, float], targets: dict[str, float], setup: Setup) -> Result:
    """The targets are for an H100 at full size, so a small run only reports its figures."""
    missed = [name for name, target in targets.items() if not measured[name] >= target]
    words = [f"{name} {measured[name]:.3g} (target {targets[name]:g})" for name in targets]
    status = "missed" if missed and not setup.small else "ok"
    return {"status": status, "summary": ", ".join(words), "measured": measured, "targets": targets}


def run_part(name: str, module: str, options: argparse.Namespace) -> Result:
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger("detlib").setLevel(logging.INFO)
    setup = Setup(name, options)
    try:
        result = getattr(importlib.import_module(f"tools.gpu_check.{module}"), name)(setup)
    except Skipped as reason:
        return {"status": "skipped", "summary": str(reason)}
    inputs = {
        "images": "COCO" if setup.reference and not setup.small else "generated",
        "weights": "ImageNet" if setup.weights else "random",
    }
    environment = describe_environment(torch.device(setup.device))
    return {"status": "ok", **result, "inputs": inputs, "environment": environment}
