"""Which detector a config names, and where that detector keeps its settings."""

from detlib.config.node import Config
from detlib.structures.conventions import CONVENTIONS, Conventions
from detlib.structures.panoptic import MergeRules


def detector_name(cfg: Config) -> str:
    """Upstream calls every detector a GeneralizedRCNN, and tells them apart by two flags."""
    model = cfg.MODEL
    if model.META_ARCHITECTURE == "GeneralizedRCNN" and model.RETINANET_ON:
        return "RetinaNet"
    if model.META_ARCHITECTURE == "GeneralizedRCNN" and model.RPN_ONLY:
        return "ProposalNetwork"
    return str(model.META_ARCHITECTURE)


def classes_section(cfg: Config) -> str:
    """The section of `MODEL` whose `NUM_CLASSES` counts."""
    return "RETINANET" if detector_name(cfg) == "RetinaNet" else "ROI_BOX_HEAD"


def num_classes(cfg: Config) -> int:
    """For a settled config, the number of classes with the background."""
    return int(cfg.MODEL[classes_section(cfg)].NUM_CLASSES)


def detection_limit(cfg: Config) -> int:
    """The most detections that an image can have."""
    for_roi_heads, for_others = cfg.MODEL.ROI_HEADS.DETECTIONS_PER_IMG, cfg.TEST.DETECTIONS_PER_IMG
    if detector_name(cfg) == "GeneralizedRCNN":
        return int(for_roi_heads)
    if detector_name(cfg) == "RetinaNet":
        return int(for_others)
    return int(max(for_roi_heads, for_others))  # A user's detector may follow either.


def conventions_of(cfg: Config) -> Conventions:
    return CONVENTIONS[cfg.MODEL.CONVENTIONS]


def merge_rules(cfg: Config) -> MergeRules | None:
    """None unless the model is a panoptic one."""
    if not cfg.MODEL.PANOPTIC_ON:
        return None
    section = cfg.MODEL.PANOPTIC
    names = section.STUFF_NAMES or tuple(f"stuff {n}" for n in range(1, section.NUM_CLASSES))
    return MergeRules(names, section.SCORE_THRESH, section.OVERLAP_THRESH, section.STUFF_AREA)
