"""Reading a weights file, and recognising what kind it is. Nothing in a file can run code."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from detlib.errors import DetlibError
from detlib.pretrained import coco_names, from_detectron2, timm_models, zoo
from detlib.pretrained.checkpoint_format import check_tensors, current_entries
from detlib.pretrained.containers import load_contents
from detlib.pretrained.foreign import BATCH_NORM_EPSILON, KEYPOINT, Foreign
from detlib.pretrained.from_torchvision import (
    IMAGENET_CONVENTIONS,
    from_torchvision,
    is_torchvision,
)
from detlib.pretrained.model_catalog import DETECTRON
from detlib.structures.conventions import UPSTREAM_NAME
from detlib.utils.nested import flatten

_IMAGENET_KEYS = {"conv1.weight", "bn1.running_var", "layer1.0.conv1.weight"}
_UPSTREAM = {"MODEL.CONVENTIONS": UPSTREAM_NAME}
_DESCRIBING_ENTRIES = ("format_version", "config", "classes", "precision", "iteration", "data")


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    tensors: dict[str, Tensor]
    entries: dict[str, Any]  # This is whatever the file holds beside the weights.
    conventions: dict[str, Any]  # These weights need these config values.
    epsilon: float = 0.0  # Its batch norms add this to the variance.
    identity: str = ""  # It is the same for any copy of these weights, and differs otherwise.
    foreign: Foreign | None = (
        None  # It is there if torchvision or detectron2 trained this detector.
    )

    def epsilon_of(self, norm: str) -> float:
        """What the batch norm of this name adds to its variance. detlib's frozen ones add none."""
        if self.is_detlib and f"{norm}.num_batches_tracked" in self.tensors:
            return BATCH_NORM_EPSILON
        return self.epsilon

    @property
    def is_detlib(self) -> bool:
        return "format_version" in self.entries

    @property
    def classes(self) -> tuple[str, ...]:
        """Other libraries record none. Their models get COCO's names, if laid out for those."""
        if self.foreign:
            return coco_names.coco_classes(
                self.foreign.library, self.foreign.classes, self.keypoints
            )
        return tuple(self.entries.get("classes", ())) if self.is_detlib else ()

    @property
    def keypoints(self) -> int:
        return len(self.tensors.get(f"{KEYPOINT}predictor.kps_score_lowres.bias", ()))

    @property
    def stuff_classes(self) -> int:
        """With the one that stands for all objects."""
        return len(self.tensors.get("semantic.stuff_logits.bias", ()))

    @property
    def stuff(self) -> tuple[str, ...]:
        if self.foreign and self.classes and self.stuff_classes == len(coco_names.STUFF) + 1:
            return coco_names.STUFF
        return tuple(self.config.get("MODEL.PANOPTIC.STUFF_NAMES", ()))

    @property
    def config(self) -> dict[str, Any]:
        """The recorded config as dotted keys; empty if there is none."""
        return flatten(self.entries["config"]) if self.is_detlib else {}

    @property
    def data(self) -> dict[str, Any]:
        """What a detlib checkpoint records of the data that it was trained on."""
        return self.entries.get("data", {}) if self.is_detlib else {}

    @property
    def threshold(self) -> float | None:
        """The score that gave the best F1, if these weights were validated."""
        return self.entries.get("threshold") if self.is_detlib else None

    def without_values(self) -> "WeightsFile":
        """All that describes the model, in next to no memory."""
        shapes = {key: tensor.to("meta") for key, tensor in self.tensors.items()}
        entries = {key: self.entries[key] for key in _DESCRIBING_ENTRIES if key in self.entries}
        foreign = self.foreign and dataclasses.replace(
            self.foreign, tensors=shapes, alternatives={}
        )
        return dataclasses.replace(self, tensors=shapes, entries=entries, foreign=foreign)

    @property
    def precision(self) -> dict[str, Any]:
        return (self.entries.get("precision") or {}) if self.is_detlib else {}


def known_by_address(address: str, body: str) -> WeightsFile | None:
    """A description with no tensors, for the publishers whose files all need the same."""
    if address.startswith(DETECTRON) and address.endswith(".pkl"):
        return WeightsFile(Path(address), {}, {}, {} if "/ImageNet" in address else _UPSTREAM)
    if address.startswith("hf://timm/"):
        conventions = IMAGENET_CONVENTIONS
        if body.startswith(timm_models.PREFIX):
            conventions = timm_models.timm_conventions(body.removeprefix(timm_models.PREFIX))
        return WeightsFile(Path(address), {}, {}, conventions)
    return None


def read_weights_file(path: Path, body: str = "") -> WeightsFile:
    """`body` names the backbone, because a timm model's weights do not say what they need."""
    contents, identity = load_contents(path)
    entries: dict[str, Any] = {}
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(contents, dict) and isinstance(contents.get(key), dict):
            entries, contents = contents, contents.pop(key)
    if not isinstance(contents, dict) or not any(isinstance(v, Tensor) for v in contents.values()):
        raise DetlibError(f"{path} holds no model weights.")
    tensors = {key: value for key, value in contents.items() if isinstance(value, Tensor)}
    check_tensors(path, tensors)
    if all(key.startswith("module.") for key in tensors):
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}

    if from_detectron2.is_detectron2(tensors) or is_torchvision(tensors):
        return _foreign_file(path, tensors, identity)
    conventions: dict[str, Any] = {}
    epsilon = 0.0
    if "format_version" in entries:
        entries = current_entries(path, entries)
        recorded = flatten(entries["config"])
        keys = list(IMAGENET_CONVENTIONS)
        if str(recorded.get("MODEL.BACKBONE.CONV_BODY")).startswith(timm_models.PREFIX):
            keys.append("MODEL.BACKBONE.PYRAMID")
        keys += ["MODEL.CONVENTIONS", "MODEL.FROM_WEIGHTS"]
        if isinstance(inherited := recorded.get("MODEL.FROM_WEIGHTS"), list | tuple):
            keys += [key for key in inherited if str(key).startswith(("MODEL.", "INPUT."))]
        conventions = _UPSTREAM | {key: recorded[key] for key in keys if key in recorded}
    elif from_detectron2.is_detectron2_body(tensors):
        tensors, epsilon = from_detectron2.body_from_detectron2(tensors), BATCH_NORM_EPSILON
    elif body.startswith(timm_models.PREFIX) and not any(key.startswith("rpn.") for key in tensors):
        conventions = timm_models.timm_conventions(body.removeprefix(timm_models.PREFIX))
    elif tensors.keys() >= _IMAGENET_KEYS and path.suffix.lower() != ".pkl":
        conventions, epsilon = IMAGENET_CONVENTIONS, BATCH_NORM_EPSILON
    elif any(key.startswith("rpn.head.") for key in tensors):
        conventions = _UPSTREAM
    return WeightsFile(path, tensors, entries, conventions, epsilon, identity)


def _foreign_file(path: Path, tensors: dict[str, Tensor], identity: str) -> WeightsFile:
    convert = from_torchvision if is_torchvision(tensors) else from_detectron2.from_detectron2
    try:
        model = convert(tensors)
    except DetlibError as error:
        raise DetlibError(f"Cannot use {path}: {error}") from error
    except (LookupError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise DetlibError(
            f"Cannot use {path}: it is not a whole detector on a ResNet with an FPN ({error!r})."
        ) from error
    published = zoo.recognise(path, identity)
    epsilon = 0.0 if published and published.has_no_epsilon else BATCH_NORM_EPSILON
    # Only a frozen norm counts no batches, and torchvision has had those with both epsilons.
    is_frozen = not any(key.endswith("num_batches_tracked") for key in tensors)
    model.epsilon_is_a_guess = model.library == "torchvision" and is_frozen and not published
    conventions = {"MODEL.CONVENTIONS": model.library}
    return WeightsFile(path, model.tensors, {}, conventions, epsilon, identity, model)
