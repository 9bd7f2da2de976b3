"""How the libraries that train detectors differ in their geometry and their losses.

Weights work only under the conventions that they were trained with. `MODEL.CONVENTIONS` names one
row of `CONVENTIONS`, and every part that depends on a convention reads it from here.

Boxes are always stored with inclusive corners: a box whose continuous far edge is at 10 has an x2
of 9. Areas, overlaps, coding and flips then come out the same under every row.
"""

from typing import Literal, NamedTuple


class Conventions(NamedTuple):
    """The defaults are maskrcnn-benchmark's."""

    # Whether scaling, clipping and pooling take a box to its far edge, and not to its last pixel.
    continuous: bool = False
    # Whether ROIAlign and masks place a pixel's centre half a pixel from its corner.
    aligned: bool = False
    # What is added to a keypoint's pixel index while it is scaled, or placed in a heatmap.
    keypoint_shift: float = 0.0
    # Whether a keypoint's logit is relative to its whole heatmap, and so a log probability.
    keypoint_scores: bool = False
    # "cell": around the first cell's centre. "exact" and "rounded": around 0.
    anchors: Literal["cell", "exact", "rounded"] = "cell"
    # Which side of a resized image is rounded, and how; see `data.resizing`.
    sizing: Literal["short side", "nearest", "down"] = "short side"
    antialias: bool = True
    # Whether the RPN's losses are divided by the anchors that it wanted, and not those it drew.
    rpn_divides_by_quota: bool = False
    # What RetinaNet's losses are divided by: the positives of the batch, a running mean of those,
    # or those of each image.
    retinanet_divisor: Literal["batch", "running", "image"] = "batch"
    retinanet_clips_after_nms: bool = False


UPSTREAM = Conventions()
UPSTREAM_NAME = "maskrcnn-benchmark"
CONVENTIONS = {
    UPSTREAM_NAME: UPSTREAM,
    "detectron2": Conventions(
        continuous=True,
        aligned=True,
        keypoint_shift=0.5,
        keypoint_scores=True,
        anchors="exact",
        sizing="nearest",
        rpn_divides_by_quota=True,
        retinanet_divisor="running",
        retinanet_clips_after_nms=True,
    ),
    "torchvision": Conventions(
        continuous=True,
        anchors="rounded",
        sizing="down",
        antialias=False,
        retinanet_divisor="image",
    ),
}
