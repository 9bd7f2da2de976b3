"""Seeded random cases."""

import random

import pytest
import torch

from detlib.config import default_config
from detlib.data import COCODataset
from detlib.data.transforms import Transform
from detlib.evaluation import evaluate

from helpers import edited, perfect_results, read_json, write_here
from scenes import extent, scene


@pytest.mark.parametrize("seed", range(4))
def test_boxes_masks_and_keypoints_follow_the_pixels(seed):
    rng, objects = random.Random(seed), 0
    for case in range(40):
        image, target = scene(rng)
        sizes, zoom = [rng.randint(80, 160) for _ in range(2)], rng.choice([(1, 1), (0.6, 2)])
        transform = Transform(sizes, 250, (0.5, 0.5), [("BRIGHTNESS", 0.1)], zoom)
        pixels, moved = transform(image, target, case)
        assert moved.size == (pixels.size(2), pixels.size(1))
        largest = transform.shape(*image.shape[1:], transform.room_for(case)[0])
        assert (torch.tensor(pixels.shape[1:]) <= torch.tensor(largest)).all()
        # Inclusive coordinates leave a box up to one source pixel short.
        slack = 1 + zoom[1] * max(sizes) / min(image.shape[1:])
        for index, channel in enumerate(moved.get_field("labels").tolist()):
            painted, objects = pixels[channel] > 120, objects + 1
            mask = moved.get_field("masks")[index].get_mask_tensor()
            assert (moved.bbox[index] - extent(painted)).abs().max() <= slack
            assert (extent(mask) - extent(painted)).abs().max() <= 2
            points = moved.get_field("keypoints").keypoints[index]
            assert all(painted[int(y), int(x)] for x, y, seen in points.tolist() if seen)
            if points[:, 2].all():
                assert (points[0, :2] < points[3, :2]).all()  # still top left and bottom right
            else:
                assert zoom[1] > 1
    assert objects > 90


@pytest.mark.parametrize("seed", range(12))
def test_the_truth_scores_perfectly_under_any_renumbering(shapes, tmp_path, seed):
    rng = random.Random(seed)

    def new_ids(rows):
        numbers = rng.sample(
            rng.choice([range(len(rows)), range(2**62), range(-99, 99)]), len(rows)
        )
        spell = rng.choice([int, str, "id-{}".format])
        ids = {row["id"]: spell(number) for row, number in zip(rows, numbers, strict=True)}
        for row in rows:
            row["id"] = ids[row["id"]]
        rng.shuffle(rows)
        return ids

    def renumber(data):
        images, categories = new_ids(data["images"]), new_ids(data["categories"])
        new_ids(data["annotations"])
        for row in data["annotations"]:
            row.update(image_id=images[row["image_id"]], category_id=categories[row["category_id"]])
            if seed % 3 == 0:
                row["id"] = rng.randrange(3)

    # The predictions come from the original file, as a model trained on it would give them.
    plain, dataset = (
        COCODataset(shapes),
        COCODataset(*edited(shapes, tmp_path, renumber).split("::")),
    )
    dataset.use_classes(plain.classes)
    truth = dict(zip(plain.annotations.file_names, perfect_results(plain).values(), strict=True))
    results = {index: truth[name] for index, name in enumerate(dataset.annotations.file_names)}
    metrics = evaluate(default_config(), dataset, results, write_here)
    assert (metrics["bbox"]["AP"], metrics["segm"]["AP"]) == pytest.approx((1, 1))
    written, given = (
        sorted((repr(row["image_id"]), repr(row["category_id"]), row["bbox"]) for row in rows)
        for rows in (read_json("bbox.json"), read_json("edited.json")["annotations"])
    )
    assert written == given
