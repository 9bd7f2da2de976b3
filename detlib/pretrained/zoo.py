"""Detectors that torchvision and detectron2 have trained on COCO, by their `zoo://` names."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from detlib.errors import DetlibError, suggest

PREFIX = "zoo://"
ADDRESSES = {
    "torchvision": "https://download.pytorch.org/models/",
    "detectron2": "https://dl.fbaipublicfiles.com/detectron2/",
}
_LICENCES = {"torchvision": "none named; COCO's terms may apply", "detectron2": "CC BY-SA 3.0"}
_HASHES = {"torchvision": "sha256", "detectron2": "md5"}

# The scores are the publishers' own, on COCO val2017: box AP, then mask or keypoint AP, then PQ.
_TORCHVISION = [
    ("fasterrcnn_resnet50_fpn", "258fb6c6", "37.0"),
    ("fasterrcnn_resnet50_fpn_v2", "dd69338a", "46.7"),
    ("maskrcnn_resnet50_fpn", "bf2d0c1e", "37.9/34.6"),
    ("maskrcnn_resnet50_fpn_v2", "73cbd019", "47.4/41.8"),
    ("keypointrcnn_resnet50_fpn", "fc266e95", "54.6/65.0"),
    ("keypointrcnn_resnet50_fpn_legacy", "9f466800", "50.6/61.1"),
    ("retinanet_resnet50_fpn", "eeacb38b", "36.4"),
    ("retinanet_resnet50_fpn_v2", "5905b1c5", "41.5"),
]
_DETECTRON2 = [
    ("COCO-Detection", "faster_rcnn_R_50_FPN_3x", 137849458, "280758", "40.2"),
    ("COCO-Detection", "faster_rcnn_R_101_FPN_3x", 137851257, "f6e8b1", "42.0"),
    ("COCO-Detection", "faster_rcnn_X_101_32x8d_FPN_3x", 139173657, "68b088", "43.0"),
    ("COCO-Detection", "retinanet_R_50_FPN_3x", 190397829, "5bd44e", "38.7"),
    ("COCO-Detection", "retinanet_R_101_FPN_3x", 190397697, "971ab9", "40.4"),
    ("COCO-InstanceSegmentation", "mask_rcnn_R_50_FPN_1x", 137260431, "a54504", "38.6/35.2"),
    ("COCO-InstanceSegmentation", "mask_rcnn_R_50_FPN_3x", 137849600, "f10217", "41.0/37.2"),
    ("COCO-InstanceSegmentation", "mask_rcnn_R_101_FPN_3x", 138205316, "a3ec72", "42.9/38.6"),
    ("COCO-InstanceSegmentation", "mask_rcnn_X_101_32x8d_FPN_3x", 139653917, "2d9806", "44.3/39.5"),
    ("Misc", "cascade_mask_rcnn_R_50_FPN_3x", 144998488, "480dd8", "44.3/38.5"),
    ("COCO-Keypoints", "keypoint_rcnn_R_50_FPN_3x", 137849621, "a6e10b", "55.4/65.5"),
    ("COCO-Keypoints", "keypoint_rcnn_R_101_FPN_3x", 138363331, "997cc7", "56.4/66.1"),
    ("COCO-PanopticSegmentation", "panoptic_fpn_R_50_3x", 139514569, "c10459", "40.0/36.5/41.5"),
    ("COCO-PanopticSegmentation", "panoptic_fpn_R_101_3x", 139514519, "cafdb1", "42.4/38.5/43.0"),
]


class Published(NamedTuple):
    library: str
    model: str
    path: str  # It is relative to the library's address.
    digest: str  # The file's hash begins with this.
    scores: str

    @property
    def name(self) -> str:
        return f"{PREFIX}{self.library}/{self.model}"

    @property
    def url(self) -> str:
        return ADDRESSES[self.library] + self.path

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def has_no_epsilon(self) -> bool:
        """torchvision trained its first COCO models with norms that add none."""
        return self.library == "torchvision" and self.model.endswith("_fpn")

    def matches(self, path: Path) -> bool:
        digest = hashlib.new(_HASHES[self.library], usedforsecurity=False)
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest().startswith(self.digest)


MODELS = [
    Published(
        "torchvision", model, f"{model.removesuffix('_legacy')}_coco-{digest}.pth", digest, scores
    )
    for model, digest, scores in _TORCHVISION
] + [
    Published("detectron2", model, f"{task}/{model}/{job}/model_final_{digest}.pkl", digest, scores)
    for task, model, job, digest, scores in _DETECTRON2
]


def find(name: str) -> Published:
    by_name = {model.name.lower(): model for model in MODELS}
    if name.lower() not in by_name:
        hint = suggest(name, [model.name for model in MODELS])
        raise DetlibError(f"The zoo has no {name}.{hint} `detlib zoo` lists the names.")
    return by_name[name.lower()]


def recognise(path: Path, identity: str) -> Published | None:
    """By the file's name or, for files whose identity is their SHA-256, by that."""
    found = (x for x in MODELS if x.file_name == path.name or identity.startswith(x.digest))
    return next(found, None)


def listing() -> str:
    rows = [("Name", "COCO AP", "Licence of the weights")]
    rows += [(model.name, model.scores, _LICENCES[model.library]) for model in MODELS]
    lines = [f"{name:<51} {scores:<15} {licence}" for name, scores, licence in rows]
    note = "The scores are the publishers': box AP, then mask or keypoint AP, then PQ."
    return "\n".join([*lines, "", note])
