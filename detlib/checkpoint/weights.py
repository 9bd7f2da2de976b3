"""Filling a model from a weights file."""

import logging
import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from detlib.errors import DetlibError, bullets
from detlib.pretrained.weights_file import WeightsFile

logger = logging.getLogger(__name__)

_CLASS_LAYERS = re.compile(r"predictor\.(cls_score|bbox_pred|mask_fcn_logits)\.")
_OPTIONAL = re.compile(r"\.cell_anchors\.|num_batches_tracked$|^rpn\.positives\.")
_ADDED = re.compile(r"\.offset\.|^backbone\.body\.norm\.")  # No ImageNet file has these.
_STAGE = re.compile(r"layer\d+")


def _spelling(key: str) -> str:
    """timm writes `stages.0` as `stages_0` in a model that returns feature maps."""
    return key.replace("_", ".")


def _match_key(key: str, available: Mapping[str, str]) -> str | None:
    """The longest dotted suffix of a model's key among a file's, which go by their `_spelling`.

    A suffix never starts inside a ResNet stage: `conv1.weight` fills the stem and no block.
    """
    parts = key.split(".")
    # A deformable layer starts from an ordinary one.
    if ".conv2.conv." in key and _spelling(key) not in available:
        if plain := _match_key(key.replace(".conv2.conv.", ".conv2."), available):
            return plain
    for start in range(max(1, len(parts) - (parts[-1] in ("weight", "bias")))):
        if source := available.get(_spelling(".".join(parts[start:]))):
            return source
        if _STAGE.fullmatch(parts[start]):
            break
    return None


def load_weights(model: nn.Module, weights: WeightsFile, *, complete: bool) -> None:
    """Load `weights`, or raise and leave the model as it was.

    If `complete`, as for testing and resuming, every layer must be filled. Otherwise only the
    backbone's body must be, and layers that depend on the classes stay as initialised if they
    do not fit.
    """
    state = model.state_dict()
    available = {_spelling(key): key for key in weights.tensors}
    sources = {key: _match_key(key, available) for key in state}
    one_stage = any(".cls_tower." in key for key in state)
    anchors = {key for key in state if ".cell_anchors." in key}  # The config gives them.
    alternatives = weights.foreign.alternatives if weights.foreign else {}
    epsilon = _chosen_epsilon(model, weights)
    loaded, missing, renewed, misfits = {}, [], [], []
    for key, source in sources.items():
        if source is None:
            if not _OPTIONAL.search(key):
                missing.append(key)
            continue
        tensor = weights.tensors[source]
        if source in alternatives and alternatives[source].shape == state[key].shape:
            tensor = alternatives[source]
        fits = tensor.shape == state[key].shape
        by_class = _CLASS_LAYERS.search(key) or (one_stage and ".cls_logits." in key)
        if key in anchors:
            if complete and not _same_anchors(tensor, state[key]):
                misfits.append(f"{key}: trained with other ANCHOR_SIZES or ASPECT_RATIOS")
        elif (
            not complete
            and not fits
            and (by_class or ".predictor." in key or ".stuff_logits." in key)
        ):
            renewed.append(key)
        elif not fits:
            misfits.append(f"{key}: {list(tensor.shape)} there, {list(state[key].shape)} here")
        elif not tensor.isfinite().all():
            misfits.append(f"{key}: holds NaN or infinity")
        else:
            loaded[key] = tensor
            layer, _, name = key.rpartition(".")
            # Our frozen batch norm, like upstream's, has no epsilon of its own.
            if name == "running_var" and not hasattr(model.get_submodule(layer), "eps"):
                own = weights.epsilon_of(source.rpartition(".")[0])
                loaded[key] = tensor.float() + (own if epsilon is None else epsilon)

    if misfits:
        raise DetlibError(
            f"{weights.path} does not fit the configured model:{bullets(misfits)}\n"
            "Check the architecture and the classes (MODEL.CLASS_NAMES)."
        )
    if not loaded:
        raise DetlibError(f"No key of {weights.path} matches the model.")
    body = [key for key in missing if key.startswith("backbone.body.") and not _ADDED.search(key)]
    required = missing if complete else body
    if required:
        hint = "A trained detector is needed here." if complete else "Is it the same backbone?"
        raise DetlibError(
            f"{weights.path} leaves {len(required)} of the model's tensors unfilled:"
            f"{bullets(_layers(required))}\n{hint}"
        )
    used = set(sources.values())
    unused = [k for k in weights.tensors if k not in used and "num_batches_tracked" not in k]
    if deeper := [key for key in unused if _is_extra_block(key, state)]:
        raise DetlibError(
            f"{weights.path} is for a deeper backbone than MODEL.BACKBONE.CONV_BODY; it also has:"
            f"{bullets(_layers(deeper))}"
        )

    model.load_state_dict(loaded, strict=False)
    logger.info("Loaded %d tensors from %s", len(loaded), weights.path)
    for keys, meaning in (
        (missing, "Not in the file, so newly initialised"),
        (renewed, "Re-created for the new classes"),
        (unused, "In the file but not used"),
    ):
        if keys:
            logger.info("%s: %s", meaning, ", ".join(_layers(keys)))


def _chosen_epsilon(model: nn.Module, weights: WeightsFile) -> float | None:
    """`MODEL.RESNETS.NORM_EPSILON`, if it is set. A detlib checkpoint has had its own added."""
    cfg = getattr(model, "cfg", None)
    if cfg is not None and cfg.MODEL.RESNETS.NORM_EPSILON >= 0 and not weights.is_detlib:
        return float(cfg.MODEL.RESNETS.NORM_EPSILON)
    if weights.foreign and weights.foreign.epsilon_is_a_guess:
        logger.info(
            "%s does not record its norms' epsilon, so it is taken to be 1e-5. If the model was "
            "built from torchvision's COCO_V1 weights, set MODEL.RESNETS.NORM_EPSILON 0.",
            weights.path.name,
        )
    return None


def _same_anchors(saved: Tensor, own: Tensor) -> bool:
    """The tolerance allows for files that upstream saved in float16."""
    return saved.shape == own.shape and torch.allclose(saved.to(own), own, rtol=1e-3)


def _layers(keys: list[str]) -> list[str]:
    return list(dict.fromkeys(key.rpartition(".")[0] or key for key in keys))


def _is_extra_block(key: str, state: Collection[str]) -> bool:
    block = re.search(r"(?:^|\.)(layer\d+\.)\d+\.conv1\.weight$", key)
    return block is not None and any(f".{block[1]}" in name for name in state)
