"""Whole detectors."""

from detlib.modeling.detectors.base import Detector
from detlib.modeling.detectors.one_stage import ProposalNetwork, RetinaNet
from detlib.modeling.detectors.rcnn import GeneralizedRCNN

__all__ = ["Detector", "GeneralizedRCNN", "ProposalNetwork", "RetinaNet"]
