"""From a command's arguments to a config, a strategy and a loaded model."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from detlib import ops, precision
from detlib.checkpoint import load_weights
from detlib.config import Config, default_config, load_config, resolve
from detlib.config.classes import HEADS
from detlib.config.foreign_weights import foreign_class_names, values_for_testing
from detlib.config.limits import keep_as_trained
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.inference.step import observe_dtypes, uses_graphs
from detlib.modeling import Detector, build_detection_model
from detlib.precision import Strategy
from detlib.pretrained.run_weights import last_checkpoint
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.devices import resolve_device
from detlib.utils.files import PathLike
from detlib.utils.nested import flatten
from detlib.utils.outputs import fingerprint

logger = logging.getLogger(__name__)


# What a checkpoint's config says about the run that wrote it, rather than about the model.
# PATHS_CATALOG is among them because it is code, which a checkpoint must not be able to run.
_NOT_INHERITED = (
    "PATHS_CATALOG",
    "DTYPE",
    "MODEL.COMPILE",
    "MODEL.DEVICE",
    "MODEL.WEIGHT",
    "OUTPUT_DIR",
    "TEST.EXPECTED_RESULTS",
)


def choose_strategy(
    cfg: Config, restoring: WeightsFile | None = None, device: str = ""
) -> Strategy:
    """An explicit DTYPE, else the one that the checkpoint recorded, else the device's best."""
    recorded = restoring.precision.get("strategy") if restoring else None
    name = recorded if recorded and cfg.DTYPE == "auto" else cfg.DTYPE
    if recorded and name != recorded:
        logger.info("DTYPE %s overrides the checkpoint's %s", name, recorded)
    elif recorded:
        logger.info("Restoring DTYPE %s from the checkpoint", name)
    if name == "auto":
        name = precision.default_name(resolve_device(cfg.MODEL.DEVICE))
    strategy = precision.build(name, device or cfg.MODEL.DEVICE)
    if strategy.device.type == "cuda" and strategy.device.index is not None:
        torch.cuda.set_device(strategy.device)
    return strategy


def report_precision(cfg: Config, strategy: Strategy) -> dict[str, str]:
    """Log what really runs, and return it as `metrics.json` records it."""
    device, observed = strategy.device, observe_dtypes(strategy.model, strategy)
    logger.info(
        "DTYPE %s (backend %s) on %s: observed %s in the backbone and %s in the heads; %s, %s",
        strategy.name,
        strategy.backend,
        torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        observed["backbone"],
        observed["heads"],
        "Triton kernels" if ops.kernels_run_on(device) else "reference ops",
        "CUDA graphs" if uses_graphs(cfg, strategy) else "no CUDA graphs",
    )
    if caveat := strategy.caveat():
        logger.warning(caveat)
    return {"strategy": strategy.name, "observed": observed["backbone"]}


def weights_source(path: Path, identity: str) -> dict[str, str]:
    return {"weights": str(path.absolute()), "weights_id": identity}


def settings_id(cfg: Config) -> str:
    """It changes with any setting that can change what given weights find in a given image."""
    unrelated = ("SOLVER.", "DATASETS.", "OUTPUT_DIR", "MODEL.WEIGHT", "DATALOADER.NUM_", "DTYPE")
    return fingerprint(sorted(x for x in flatten(cfg).items() if not x[0].startswith(unrelated)))


@dataclass
class TrainedModel:
    """A model ready for inference, with what it was built from."""

    cfg: Config
    strategy: Strategy
    model: Detector
    source: dict[str, str] = field(default_factory=dict)  # What results say of its weights.
    threshold: float | None = None  # The score that gave the best F1 in validation.

    @property
    def classes(self) -> tuple[str, ...]:
        return ("object",) if self.model.proposals_only else self.cfg.MODEL.CLASS_NAMES


def find_trained(
    checkpoint: PathLike | None, config_file: PathLike | None = None, overrides: Sequence[Any] = ()
) -> tuple[Config, WeightsFile]:
    """The weights to test, and their config, not yet resolved.

    They are `checkpoint`, which may be a run's folder, else a MODEL.WEIGHT among the overrides,
    else OUTPUT_DIR's last checkpoint, else the config file's MODEL.WEIGHT.
    """
    # Until the checkpoint's config is in, its own extra keys are unknown.
    needs_config = checkpoint is None or str(checkpoint).startswith("catalog://")
    cfg = load_config(config_file, overrides) if needs_config else default_config()
    named = cfg.MODEL.WEIGHT if "MODEL.WEIGHT" in overrides[::2] else ""
    source = checkpoint or named or last_checkpoint(cfg.OUTPUT_DIR) or cfg.MODEL.WEIGHT
    if not source:
        raise DetlibError(
            f"There are no weights to test: {os.path.abspath(cfg.OUTPUT_DIR)} holds no checkpoint. "
            "Give --ckpt, or the OUTPUT_DIR of a training run."
        )
    weights = read_weights(os.fspath(source), cfg)
    if not (weights.is_detlib or weights.foreign or config_file or overrides):
        raise DetlibError(f"{weights.path} records no config, so it needs a config file.")
    base = {key: value for key, value in weights.config.items() if key not in _NOT_INHERITED}
    if weights.foreign:
        base = values_for_testing(weights.foreign)
    if not config_file:
        base["OUTPUT_DIR"] = str(weights.path.parent) if weights.is_detlib else "."
    cfg = load_config(config_file, overrides, base)
    cfg.MODEL.WEIGHT = str(weights.path)
    cfg.sources.recorded = weights.data
    keep_as_trained(cfg, weights.config)
    for key, _ in HEADS.values():  # Training drops a head that its data has no labels for.
        if weights.config.get(f"MODEL.{key}") is False and f"MODEL.{key}" not in overrides[::2]:
            cfg.MODEL[key] = False
    names = weights.classes
    if weights.foreign:
        names = cfg.MODEL.CLASS_NAMES or foreign_class_names(cfg, weights)
    if weights.is_detlib:
        cfg.MODEL.PANOPTIC.STUFF_NAMES = weights.stuff
    if names:  # The labels mean what they meant in training.
        cfg.MODEL.CLASS_NAMES = names
        cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = 0
    return cfg, weights


class _NoRandomWeights(torch.overrides.TorchFunctionMode):
    """Drawing values for parameters that are about to be loaded takes longer than loading them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("kaiming_uniform_", "uniform_", "normal_"):
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, torch.nn.Parameter):
                return target.detach().zero_()
        return func(*args, **kwargs)


def load_trained(
    cfg: Config, weights: WeightsFile, strategy: Strategy | None = None, calibrating: bool = False
) -> TrainedModel:
    strategy = strategy or choose_strategy(cfg, weights)
    cfg = resolve(cfg, weights)
    with _NoRandomWeights():
        model = build_detection_model(cfg)
    load_weights(model, weights, complete=True)
    model.to(strategy.device).eval().requires_grad_(False)
    source = weights_source(weights.path, weights.identity)
    model = strategy.prepare(model)
    if not strategy.trains and not calibrating:  # What other strategies record is for training.
        strategy.load_state_dict(weights.precision)
    return TrainedModel(cfg, strategy, model, source, weights.threshold)
