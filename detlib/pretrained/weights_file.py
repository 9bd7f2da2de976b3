"""Reading a weights file, and recognising what kind it is. Nothing in a file can run code."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from detlib.errors import DetlibError
from detlib.pretrained import timm_models
from detlib.pretrained.checkpoint_format import check_tensors, current_entries
from detlib.pretrained.containers import load_contents
from detlib.pretrained.model_catalog import DETECTRON
from detlib.utils.nested import flatten

_IMAGENET_CONVENTIONS = {
    "INPUT.TO_BGR255": False,
    "INPUT.PIXEL_MEAN": [0.485, 0.456, 0.406],
    "INPUT.PIXEL_STD": [0.229, 0.224, 0.225],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}
_IMAGENET_KEYS = {"conv1.weight", "bn1.running_var", "layer1.0.conv1.weight"}
_BATCH_NORM_EPSILON = 1e-5
_DESCRIBING_ENTRIES = ("format_version", "config", "classes", "precision", "iteration", "data")


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    tensors: dict[str, Tensor]
    entries: dict[str, Any]  # This is whatever the file holds beside the weights.
    conventions: dict[str, Any]  # These weights need these config values.
    epsilon: float = 0.0  # Its batch norms add this to the variance.
    identity: str = ""  # It is the same for any copy of these weights, and differs otherwise.

    def epsilon_of(self, norm: str) -> float:
        """What the batch norm of this name adds to its variance. detlib's frozen ones add none."""
        if self.is_detlib and f"{norm}.num_batches_tracked" in self.tensors:
            return _BATCH_NORM_EPSILON
        return self.epsilon

    @property
    def is_detlib(self) -> bool:
        return "format_version" in self.entries

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.entries.get("classes", ())) if self.is_detlib else ()

    @property
    def config(self) -> dict[str, Any]:
        """The recorded config as dotted keys; empty if there is none."""
        return flatten(self.entries["config"]) if self.is_detlib else {}

    @property
    def data(self) -> dict[str, Any]:
        """What a detlib checkpoint records of the data that it was trained on."""
        return self.entries.get("data", {}) if self.is_detlib else {}

    def without_values(self) -> "WeightsFile":
        """All that describes the model, in next to no memory."""
        shapes = {key: tensor.to("meta") for key, tensor in self.tensors.items()}
        entries = {key: self.entries[key] for key in _DESCRIBING_ENTRIES if key in self.entries}
        return dataclasses.replace(self, tensors=shapes, entries=entries)

    @property
    def precision(self) -> dict[str, Any]:
        return (self.entries.get("precision") or {}) if self.is_detlib else {}


def known_by_address(address: str, body: str) -> WeightsFile | None:
    """A description with no tensors, for the publishers whose files all need the same."""
    if address.startswith(DETECTRON) and address.endswith(".pkl"):
        return WeightsFile(Path(address), {}, {}, {})
    if address.startswith("hf://timm/"):
        conventions = _IMAGENET_CONVENTIONS
        if body.startswith(timm_models.PREFIX):
            conventions = timm_models.timm_conventions(body.removeprefix(timm_models.PREFIX))
        return WeightsFile(Path(address), {}, {}, conventions)
    return None


def read_weights_file(path: Path, body: str = "") -> WeightsFile:
    """`body` names the backbone, because a timm model's weights do not say what they need."""
    contents, identity = load_contents(path)
    entries: dict[str, Any] = {}
    for key in ("model", "state_dict"):
        if isinstance(contents, dict) and isinstance(contents.get(key), dict):
            entries, contents = contents, contents.pop(key)
    if not isinstance(contents, dict) or not any(isinstance(v, Tensor) for v in contents.values()):
        raise DetlibError(f"{path} holds no model weights.")
    tensors = {key: value for key, value in contents.items() if isinstance(value, Tensor)}
    check_tensors(path, tensors)
    if all(key.startswith("module.") for key in tensors):
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}

    conventions: dict[str, Any] = {}
    epsilon = 0.0
    if "format_version" in entries:
        entries = current_entries(path, entries)
        recorded = flatten(entries["config"])
        keys = list(_IMAGENET_CONVENTIONS)
        if str(recorded.get("MODEL.BACKBONE.CONV_BODY")).startswith(timm_models.PREFIX):
            keys.append("MODEL.BACKBONE.PYRAMID")
        conventions = {key: recorded[key] for key in keys if key in recorded}
    elif body.startswith(timm_models.PREFIX) and not any(key.startswith("rpn.") for key in tensors):
        conventions = timm_models.timm_conventions(body.removeprefix(timm_models.PREFIX))
    elif tensors.keys() >= _IMAGENET_KEYS and path.suffix.lower() != ".pkl":
        conventions, epsilon = _IMAGENET_CONVENTIONS, _BATCH_NORM_EPSILON
    return WeightsFile(path, tensors, entries, conventions, epsilon, identity)
