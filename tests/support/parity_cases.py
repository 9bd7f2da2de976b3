"""Loading the cases that maskrcnn-benchmark itself wrote."""

import numpy as np
import torch
from PIL import Image

from detlib.checkpoint import load_weights
from detlib.config import resolve
from detlib.config.weights import read_weights
from detlib.data import build_transforms
from detlib.data.from_config import open_datasets
from detlib.engine import load_config
from detlib.formats.images import to_tensor
from detlib.modeling import build_detection_model

from helpers import pairs, read_json


class Case:
    def __init__(self, reference, name="mask_rcnn_fpn"):
        self.folder = reference / "parity" / name
        self.config_file, self.weights = self.folder / "config.yaml", self.folder / "model.pth"
        kind = "keypoints" if "keypoint" in name else "instances"
        self.data = reference / "parity" / "data" / f"{kind}_val.json"
        self.expected = read_json(self.folder / "expected.json")
        self.arrays = {
            k: torch.from_numpy(v) for k, v in np.load(self.folder / "expected.npz").items()
        }

    def config(self, overrides=None):
        values = {"DATASETS.TEST": [str(self.data)], **(overrides or {})}
        return resolve(load_config(self.config_file, pairs(values)))

    def model(self, cfg):
        model = build_detection_model(cfg)
        load_weights(model, read_weights(self.weights), complete=True)
        return model

    def samples(self, cfg, image_ids, is_train):
        """Images and targets through our transforms, but for the resize, which is Pillow's."""
        (dataset,) = open_datasets(cfg, is_train=False)
        ids = [dataset.get_img_info(index)["id"] for index in range(len(dataset))]
        transform = build_transforms(cfg, is_train)
        images, targets = [], []
        for image_id in image_ids:
            image, target, _ = dataset[ids.index(image_id)]
            _, target = transform(image, target)
            pixels = to_tensor(image.resize(target.size, Image.BILINEAR))
            images.append(pixels.flip(2) if transform.flip_probabilities[0] else pixels)
            targets.append(target)
        return images, targets


def pair_up(boxes, expected, labels=None, expected_labels=None, tolerance=0.02):
    """For each expected box, the index of ours: same label, and within the tolerance."""
    assert len(boxes) == len(expected)
    distance = (expected[:, None] - boxes.cpu()[None]).abs().amax(2)
    if labels is not None:
        distance[expected_labels[:, None] != labels.cpu()[None]] = float("inf")
    nearest, index = distance.min(1)
    assert nearest.max() <= tolerance
    assert distance.amin(0).max() <= tolerance
    return index
