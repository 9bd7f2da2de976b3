"""A user's augmentation keeps labels on their objects, and follows the seed."""

import random

import numpy as np
import pytest
import torch
from PIL import ImageEnhance
from torchvision.transforms import v2

from detlib import engine
from detlib.config import DatasetCatalog
from detlib.data import COCODataset, make_data_loader
from detlib.data.augmentation import augment
from detlib.data.transforms import Transform
from detlib.errors import DetlibError
from detlib.formats.images import to_tensor

from helpers import assert_identical, changed, saved
from scenes import extent, scene

V2 = {
    "flips": v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]),
    "crop": v2.Compose([v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()]),
    "unsanitised": v2.RandomResizedCrop(90, scale=(0.2, 0.6)),
    "floats": v2.Compose([v2.ScaleJitter((99, 99), (1, 2)), v2.ToDtype(torch.float32, scale=True)]),
    "turn": v2.RandomAffine(20, shear=5),
}


@pytest.mark.parametrize("name", V2)
def test_torchvisions_transforms_keep_everything_aligned(name):
    rng, objects = random.Random(0), 0
    for _ in range(20):
        image, target = scene(rng)
        target.add_field("depth", torch.arange(3) * 10.0)
        image, moved = augment(V2[name], image, target)
        pixels = to_tensor(image)
        assert moved.size == image.size
        assert_identical(moved.get_field("depth"), moved.get_field("labels") * 10.0)
        for index, channel in enumerate(moved.get_field("labels").tolist()):
            painted = pixels[channel] > 127
            if painted.sum() < 150:
                continue
            objects += 1
            mask = moved.get_field("masks")[index].get_mask_tensor().bool()
            assert (mask & painted).sum() > 0.6 * (mask | painted).sum()
            outside = (moved.bbox[index] - extent(painted)) * torch.tensor([-1, -1, 1, 1])
            assert outside.min() >= -2
            assert outside.max() <= 2 or name == "turn"
            points = moved.get_field("keypoints").keypoints[index]
            assert all(painted[int(y), int(x)] for x, y, seen in points.tolist() if seen)
            if points[:, 2].all() and name != "turn":
                assert (points[0, :2] < points[3, :2]).all()  # They are still top left and so on.
    assert objects > 20


def noisy(image, target):
    factor = random.random() + np.random.rand() + torch.rand(()).item()
    return ImageEnhance.Brightness(image).enhance(factor / 1.5), target


def test_every_generator_follows_the_seed_and_the_callers_are_left_alone(cfg):
    def pixels(values):
        loader = make_data_loader(changed(cfg, values), augment=[noisy, v2.ColorJitter(0.5)])
        return torch.cat([images.tensors.flatten() for images, _, _ in loader])

    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    first, following = pixels({}), (random.random(), np.random.rand(), torch.rand(()))
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    assert (random.random(), np.random.rand(), torch.rand(())) == following
    assert_identical(pixels({"DATALOADER.NUM_WORKERS": 2}), first)
    assert not pixels({"SEED": 1})[:999].equal(first[:999])


def test_an_augmented_run_resumes_exactly_and_differs_from_a_plain_one(cfg):
    def weights(folder, steps, transform):
        for count in steps:
            values = {"OUTPUT_DIR": folder, "SOLVER.MAX_ITER": count}
            engine.train(changed(cfg, values), skip_test=True, augment=transform)
        return saved(folder)["model"]["rpn.head.conv.weight"]

    whole = weights("whole", [4], [noisy, V2["crop"]])
    assert_identical(weights("parts", [2, 4], [noisy, V2["crop"]]), whole)
    assert not weights("plain", [4], None).equal(whole)


class WithNoise(COCODataset):
    def __getitem__(self, index):
        image, target, _ = super().__getitem__(index)
        return *noisy(image, target), index


def test_a_datasets_own_randomness_follows_the_seed(cfg, shapes, monkeypatch):
    monkeypatch.setattr(DatasetCatalog, "_registered", {})
    DatasetCatalog.register("noisy", WithNoise, ann_file=shapes)
    cfg = changed(cfg, {"DATASETS.TRAIN": "noisy", "DATASETS.TEST": ()})
    first, second = (next(iter(make_data_loader(cfg)))[0].tensors for _ in range(2))
    assert_identical(first, second)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image, target: image, "must return an image and a BoxList"),
        (lambda image, target: (image.resize((9, 9)), target), "with boxes on one of size"),
        (
            v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]),
            "leave v2.Normalize out",
        ),
    ],
)
def test_an_augmentation_that_would_spoil_the_labels_is_refused(cfg, transform, message):
    with pytest.raises(DetlibError, match=message):
        engine.train(cfg, augment=transform)


def test_a_batch_shares_a_range_of_zoom_and_each_zoom_is_as_likely_as_ever():
    transform = Transform((100,), 999, zoom=(0.6, 1.5))
    batches = [transform.seeds_of_like_zoom(first * 1000, 4) for first in range(1500)]
    zooms = np.array([[transform._draw_scale(random.Random(x))[1] for x in b] for b in batches])
    bounds = np.array([transform.room_for(seeds[0])[1] for seeds in batches])
    assert (zooms.clip(max=1) <= bounds[:, None]).all()
    assert (zooms.clip(max=1) ** 2).sum() / (4 * bounds**2).sum() > 0.9
    wanted = 0.6 * 2.5 ** np.array([0.1, 0.3, 0.5, 0.9])
    assert np.quantile(zooms, [0.1, 0.3, 0.5, 0.9]) == pytest.approx(wanted, rel=0.03)
