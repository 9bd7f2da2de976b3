import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from detlib.config import resolve
from detlib.data import COCODataset, make_data_loader
from detlib.data.build import inference_loader
from detlib.data.from_config import open_datasets
from detlib.data.resizing import resize
from detlib.data.sampling import aspect_buckets, training_batches
from detlib.errors import DetlibError
from detlib.formats.images import read_image, to_tensor
from detlib.modeling import build_detection_model

from helpers import assert_identical, changed, edited, read_json
from helpers import training_batches as packed_batches


def opened(shapes, tmp_path, edit):
    return COCODataset(*edited(shapes, tmp_path, edit).split("::"))


def test_all_problems_are_listed_at_once(shapes, tmp_path):
    def edit(data):
        first, second, third, fourth, fifth = data["annotations"][:5]
        first["bbox"][2] = -4
        second["category_id"] = 99
        third["segmentation"] = [[1, 2, 3, 4, 5, 6, 7]]
        fourth["segmentation"] = {"size": [2, 2], "counts": [1, 3]}
        fifth["segmentation"][0][0] = float("nan")
        data["images"][5]["file_name"] = "gone.png"
        data["images"][6]["width"] = 999

    with pytest.raises(DetlibError) as error:
        opened(shapes, tmp_path, edit)
    for words in (
        "7 problems",
        "Annotation 1 of 0001.png: its bbox",
        "category_id 99",
        "odd number",
        "RLE of annotation 4",
        "polygons of annotation 5",
        "gone.png is missing",
        "annotations say 999x",
    ):
        assert words in str(error.value)


def test_odd_objects_keep_boxes_and_masks_aligned(shapes, tmp_path, caplog):
    square = np.zeros(
        (read_json(shapes)["images"][0]["height"], read_json(shapes)["images"][0]["width"])
    )
    square[5:15, 5:15] = 1
    rle = coco_mask.encode(np.asfortranarray(square, np.uint8))
    triangle = [20, 20, 40, 20, 40, 40]
    objects = [
        ([5, 5, 10, 10], {**rle, "counts": rle["counts"].decode()}),
        ([3, 3, 0, 9], [triangle]),  # no area
        ([500, 500, 9, 9], [triangle]),  # outside
        ([7, 7, 0.5, 0.5], []),
        ([20, 20, 20, 20], [[1, 1, 2, 2], triangle]),
        ([-5, -5, 900, 20], [[1, 1, 2, 2]]),
    ]

    def edit(data):
        data["annotations"] = [
            {"id": number, "image_id": 1, "category_id": 2, "bbox": box, "segmentation": mask}
            for number, (box, mask) in enumerate(objects)
        ]
        data["annotations"].append({**data["annotations"][0], "iscrowd": 1})

    dataset = opened(shapes, tmp_path, edit)
    image, target, _ = dataset[0]
    assert target.bbox.tolist() == [
        [5, 5, 14, 14],
        [7, 7, 7, 7],
        [20, 20, 39, 39],
        [0, 0, image.width - 1, 14],
    ]
    assert target.get_field("masks").get_mask_tensor().sum((1, 2)).tolist() == [100, 0, 190, 0]
    assert len(dataset) == 12
    assert len(dataset[1][1]) == 0
    dataset.report_training_gaps()
    assert "2 objects have no area" in caplog.text
    assert "2 objects have no mask" in caplog.text


def test_names_and_numbers_as_other_tools_write_them(shapes, tmp_path):
    def edit(data):
        names = [" cafe\u0301\xa0disc\x00", "\x1b[32mtri\tangle\x1b[0m", "星\n"]
        for category, name in zip(data["categories"], names, strict=True):
            category["name"] = name
        for row in data["annotations"]:
            row["bbox"] = list(map(str, row["bbox"]))
            row["segmentation"] = [list(map(str, row["segmentation"][0]))]

    dataset, plain = opened(shapes, tmp_path, edit), COCODataset(shapes)[0][1]
    assert dataset.classes == ("caf\xe9 disc", "tri angle", "星")
    assert_identical(dataset[0][1].bbox, plain.bbox)
    assert_identical(dataset[0][1].get_field("masks").edges, plain.get_field("masks").edges)
    with pytest.raises(DetlibError, match="needs an `id` and a `name`"):
        opened(shapes, tmp_path, lambda data: data["categories"][0].update(name=" "))


def test_labels_follow_names_not_ids_or_order(shapes, tmp_path):
    def edit(data):
        ids = {1: 90, 2: 0, 3: 7}
        data["categories"] = [{"id": ids[c["id"]], "name": c["name"]} for c in data["categories"]][
            ::-1
        ]
        for row in data["annotations"]:
            row["category_id"] = str(ids[row["category_id"]])

    plain, renumbered = COCODataset(shapes), opened(shapes, tmp_path, edit)
    assert renumbered.classes == ("star", "triangle", "disc")
    renumbered.use_classes(plain.classes)
    assert (renumbered.labels == plain.labels).all()
    assert renumbered.category_ids == {1: 90, 2: 0, 3: 7}
    with pytest.raises(DetlibError, match="(?s)does not know.*star"):
        renumbered.use_classes(["disc", "triangle"])


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("a.json", "."),
        ("a.json", "images"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
    ],
)
def test_images_are_found_where_the_layout_implies(shapes, tmp_path, file, folder):
    shutil.copytree(shapes.with_suffix(""), tmp_path / "set" / folder)
    (tmp_path / "set" / file).parent.mkdir(exist_ok=True)
    assert len(COCODataset(shutil.copy(shapes, tmp_path / "set" / file))) == 12


def test_images_that_are_nowhere(shapes, tmp_path):
    with pytest.raises(DetlibError, match="(?s)Looked in.*train.json::path"):
        COCODataset(shutil.copy(shapes, tmp_path))


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "LA", "I;16"])
def test_every_image_mode_becomes_rgb(tmp_path, mode):
    grey = np.array([[0, 1, 78, 233]], np.uint8)
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    path = tmp_path / ("a.tiff" if mode == "CMYK" else "a.png")
    image.save(path)
    assert to_tensor(read_image(path)).tolist() == [grey.tolist()] * 3


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_rotation_follows_the_stated_size(tmp_path, suffix):
    image, exif, path = Image.new("RGB", (32, 16)), Image.Exif(), tmp_path / f"a.{suffix}"
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    image.save(path, exif=exif)
    assert read_image(path).size == read_image(path, (16, 32)).size == (16, 32)
    assert read_image(path, (32, 16)).size == (32, 16)
    exif[0x0112] = 3  # upside down: the size cannot tell, so it is applied
    image.save(path, exif=exif)
    assert read_image(path, (32, 16)).getpixel((30, 8)) == (255, 255, 255)


@pytest.mark.parametrize("size", [(201, 150), (40, 30)])
def test_resizing_is_within_a_grey_level_of_pillow(shapes, size):
    image = COCODataset(shapes)[0][0]
    expected = to_tensor(image.resize(size, Image.BILINEAR))
    assert (resize(to_tensor(image), size[::-1]).int() - expected).abs().max() <= 1


def test_batches_are_full_and_unmixed_and_use_every_image_equally():
    sizes = np.array([(480, 640)] * 20 + [(640, 427)] * 13 + [(100, 400)] * 2)
    buckets = aspect_buckets(sizes, 8)
    assert buckets[0] == buckets[-1] != buckets[20]
    batches = list(itertools.islice(training_batches(buckets, 4, seed=0), 350))
    assert all(len(batch) == 4 and len(set(buckets[batch])) == 1 for batch in batches)
    uses = Counter(index for batch in batches for index in batch)
    assert len(uses) == 35
    assert 39 <= min(uses.values()) <= max(uses.values()) <= 41


def test_graphs_get_few_shapes_and_eager_steps_little_padding(cfg):
    cfg = changed(cfg, {"INPUT.MIN_SIZE_TRAIN": 128, "DATALOADER.ASPECT_RATIO_GROUPING": False})
    bucketed, tight = packed_batches(cfg, 12, bucketed=True), packed_batches(cfg, 12)
    assert len({(i.pixels.shape, t.boxes.shape, t.edges.shape) for i, t in bucketed}) == 1
    assert all(list(i.pixels.shape[2:]) == i.sizes.amax(0).tolist() for i, _ in tight)


def test_workers_change_nothing(cfg):
    cfg = changed(
        cfg, {"INPUT.MIN_SIZE_TRAIN": (48, 64), "INPUT.BRIGHTNESS": 0.3, "INPUT.HUE": 0.1}
    )
    assert_identical(
        packed_batches(changed(cfg, {"DATALOADER.NUM_WORKERS": 2}), 5), packed_batches(cfg, 5)
    )


def test_a_test_image_is_padded_as_if_alone(cfg):
    cfg = resolve(changed(cfg, {"TEST.IMS_PER_BATCH": 3}))
    batches = list(inference_loader(cfg, open_datasets(cfg, False)[0]))
    assert sorted(index for batch in batches for index in batch.indices) == list(range(12))
    for images, _, _ in batches:
        assert ((images.sizes + 31) // 32 * 32 == torch.tensor(images.pixels.shape[2:])).all()


def test_the_library_loader_feeds_the_library_model(cfg):
    model, loader = build_detection_model(cfg), make_data_loader(cfg, start_iter=1)
    assert len(loader) == len(list(loader)) == 3
    images, targets, _ = next(iter(loader))
    assert [target.size[::-1] for target in targets] == images.image_sizes
    assert all(loss.isfinite() for loss in model(images, targets).values())
    (test_loader,) = make_data_loader(cfg, is_train=False)
    images, _, indices = next(iter(test_loader))
    assert len(model.eval()(images)) == len(indices)
