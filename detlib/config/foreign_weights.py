"""What a detector of torchvision's or of detectron2's decides in a config."""

import logging
from typing import Any

from detlib.config.catalog import dataset_entries, locate_dataset
from detlib.config.families import detector_name
from detlib.config.node import Config
from detlib.errors import DetlibError
from detlib.formats.names import match_names
from detlib.formats.objects import id_key
from detlib.pretrained.coco_names import unused_name
from detlib.pretrained.foreign import Foreign
from detlib.pretrained.weights_file import WeightsFile

logger = logging.getLogger(__name__)

_BACKBONE = ("MODEL.BACKBONE.", "MODEL.RESNETS.", "MODEL.FPN.", "INPUT.")


def follow_foreign_weights(cfg: Config, model: Foreign) -> None:
    """Set what the tensors show and, unless the user has, what they were likely trained with.

    The config still chooses the family and the heads. Another family gets only the backbone.
    """
    values = {key: value for key, value in model.likely.items() if cfg.is_left_alone(key)}
    values |= model.structure
    is_one_stage = detector_name(cfg) == "RetinaNet"
    if is_one_stage != model.is_one_stage:
        values = {key: value for key, value in values.items() if key.startswith(_BACKBONE)}
        body = values["MODEL.BACKBONE.CONV_BODY"].removesuffix("-RETINANET")
        values["MODEL.BACKBONE.CONV_BODY"] = body + ("-RETINANET" if is_one_stage else "")
        if not is_one_stage and not cfg.MODEL.RPN.USE_FPN:
            raise DetlibError("These weights have an FPN, and the config has none.")
    # A checkpoint of this run brings these keys in turn, so that it resumes without the file.
    inherited = sorted({*values, *cfg.MODEL.FROM_WEIGHTS})
    cfg.set_values(values | {"MODEL.FROM_WEIGHTS": inherited})


def values_for_testing(model: Foreign) -> dict[str, Any]:
    """A whole config, for a file that comes with none."""
    return model.for_testing | model.likely | model.structure


def foreign_class_names(cfg: Config, weights: WeightsFile) -> tuple[str, ...]:
    """What the labels of a model that is to be tested mean, since its file does not say.

    Both libraries number the classes by their category ids. torchvision's labels are most often the
    ids themselves.
    """
    assert weights.foreign is not None
    count, is_torchvision = weights.foreign.classes, weights.foreign.library == "torchvision"
    entries = (*cfg.DATASETS.TRAIN, *dataset_entries(cfg, is_train=False))
    specs = [locate_dataset(cfg, entry) for entry in entries]
    spec = next((spec for spec in specs if spec.names(cfg)), None)
    names = spec.names(cfg) if spec else None
    if spec is None or names is None:
        if weights.classes:
            logger.info("%s records no class names, and is laid out for COCO's", weights.path.name)
        return weights.classes
    if not isinstance(spec.factory, str):
        return names.classes if len(names.classes) == count else weights.classes
    ids = {row["name"]: id_key(row["id"]) for row in spec.annotations(cfg).categories}
    by_id = {ids[name]: name for name in names.classes}
    are_numbers = all(isinstance(key, int) for key in by_id)
    in_order = tuple(by_id[key] for key in sorted(by_id)) if are_numbers else names.classes
    if len(in_order) == count or (weights.foreign.alternatives and len(in_order) == count + 1):
        return in_order
    if match_names(in_order, weights.classes):
        return weights.classes
    if is_torchvision and are_numbers and all(1 <= key <= count for key in by_id):
        return tuple(by_id.get(label, unused_name(label)) for label in range(1, count + 1))
    if len(cfg.MODEL.CLASS_NAMES) == count:
        return cfg.MODEL.CLASS_NAMES
    raise DetlibError(
        f"{weights.path} has {count} classes and does not name them, and {spec.entry} has "
        f"{len(in_order)}. List the model's own in MODEL.CLASS_NAMES."
    )
