"""What the engine, the predictor, the exporter and the benchmark know of a detector."""

from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import torch
from torch import Tensor, nn

from detlib.config import Config
from detlib.modeling.detectors.boxlist_calls import ScriptedForward, call_with_boxlists
from detlib.modeling.fusion import defines_after
from detlib.modeling.normalizer import Normalizer
from detlib.modeling.quantisation import quantise
from detlib.modeling.selection import Candidates
from detlib.structures import Detections, Images, Targets


class Detector(nn.Module):
    """A subclass gives `losses` and `detect`, both on padded tensors.

    If neither reads a value from the device, and no shape depends on the data, it gets graphs.
    """

    if TYPE_CHECKING:  # TorchScript would take it for an attribute that is not a module.
        backbone: Any

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg.clone()
        inputs, masks = cfg.INPUT, cfg.MODEL.ROI_MASK_HEAD
        self.normalizer = Normalizer(
            inputs.PIXEL_MEAN, inputs.PIXEL_STD, inputs.TO_BGR255, cfg.DATALOADER.SIZE_DIVISIBILITY
        )
        self.paste_threshold: float | None = None
        if cfg.MODEL.MASK_ON and masks.POSTPROCESS_MASKS:
            self.paste_threshold = masks.POSTPROCESS_MASKS_THRESHOLD
        self.proposals_only = False  # Such a detector has no classes, and is scored by recall.

    def losses(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        """Float32 scalars by name. Training minimises their sum."""
        raise NotImplementedError

    def detect(self, images: Images) -> Detections:
        raise NotImplementedError

    def check_parts(self) -> None:
        """Raise a DetlibError if the configured parts do not fit together. It runs in eval mode."""

    def features(self, images: Images) -> list[Tensor]:
        """The maps of `self.backbone`, finest first, in the dtype that the network runs in."""
        x = self.normalizer(images)
        # Under autocast, a backbone that ends in a norm returns float32.
        return [feature.to(x.dtype) for feature in list(self.backbone(x))]

    def forward(
        self, images: Images, targets: Targets | None = None
    ) -> dict[str, Tensor] | Detections:
        """Losses in training mode, else detections.

        Outside TorchScript it also takes an `ImageList` or image tensors, with a `BoxList` for
        each as targets, and then returns detections as a `BoxList` for each image.
        """
        if not torch.jit.is_scripting():  # TorchScript drops a false branch.
            if not isinstance(images, Images):
                return self._call_with_boxlists(images, targets)
        if not self.training:
            return self.detect(images)
        assert targets is not None, "In training mode the model needs targets."
        return self.losses(images, targets)

    @torch.jit.unused
    def _call_with_boxlists(self, images: Any, targets: Any) -> Any:
        return call_with_boxlists(self, images, targets)

    def quantise(self) -> dict[str, Any]:
        """For a strategy that runs in 8 bits: the layers that will, each with its `ranges`."""
        return quantise(self)

    def dense_parts(self) -> list[str]:
        """The modules for `MODEL.COMPILE`: those whose work depends only on the image's size."""
        present = dict(self.named_modules())
        return [name for name in ("backbone", "rpn.head") if name in present]

    def adapt_scripted(self, scripted: nn.Module) -> None:
        """Give the scripted copy of this model its config, and let it be called with BoxLists."""
        vars(scripted).update(forward=ScriptedForward(scripted), cfg=self.cfg)


class SampledStep(Protocol):
    rois: Tensor  # []: how many ROIs the first head takes
    instances: Tensor  # []: how many the later heads take
    most_instances: int  # The bound on that number, whatever the data; 0 with no such heads.


class SplitsItsStep(Protocol):
    """An optional extra: `losses` in three parts, around one count that is read from the device.

    The count is read while `box_losses` runs, and `instance_losses` is sized to it.
    """

    def sample(self, images: Images, targets: Targets) -> SampledStep: ...

    def box_losses(self, sampled: Any) -> dict[str, Tensor]: ...

    def instance_losses(
        self, sampled: Any, losses: dict[str, Tensor], size: int | None
    ) -> dict[str, Tensor]: ...


class PoolsViews(Protocol):
    """An optional extra: `detect` in two halves, between which `TEST.BBOX_AUG` pools the views."""

    def candidates(self, images: Images) -> Candidates: ...

    def detect_among(self, images: Images, candidates: Candidates) -> Detections: ...


def splits_its_step(model: nn.Module, written: nn.Module) -> TypeGuard[SplitsItsStep]:
    """`written` is `model` before any scripting. A subclass's own `losses` outdates the parts."""
    return defines_after(type(written), "instance_losses", "losses")


def pools_views(model: nn.Module, written: nn.Module) -> TypeGuard[PoolsViews]:
    return defines_after(type(written), "detect_among", "detect")
