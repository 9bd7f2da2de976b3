"""Building a detector from a config."""

import torch

from detlib import ops
from detlib.config import Config, detector_name, resolve
from detlib.errors import DetlibError
from detlib.modeling.detectors import Detector
from detlib.modeling.registry import DETECTORS


def build_detection_model(cfg: Config) -> Detector:
    """A freshly initialised detector on the CPU, with the conventions of `MODEL.WEIGHT`.

    Loading that file is `DetectronCheckpointer.load`'s job.
    """
    cfg = resolve(cfg)
    name = detector_name(cfg)
    model = DETECTORS[name](cfg)
    if not isinstance(model, Detector):
        raise DetlibError(f"The detector {name} must be a subclass of detlib.modeling.Detector.")
    for method in ("losses", "detect"):
        if getattr(type(model), method) is getattr(Detector, method):
            raise DetlibError(f"The detector {name} must define `{method}`.")
    model.to(memory_format=torch.channels_last)
    with torch.no_grad(), ops.force_kernels(False):
        model.eval().check_parts()
    return model.train()
