"""Input past a stated limit is refused, and the machine's own limits are lived with."""

import os
import resource
from pathlib import Path

import pytest
from PIL import Image

from detlib import engine
from detlib.data import COCODataset, make_data_loader
from detlib.errors import DetlibError
from detlib.formats import coco, images

from helpers import changed, edited, logged_rows, training_batches

_BOX = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(annotations=[_BOX] * 20_001), "limit of 20,000 objects"),
        (
            lambda d: d.update(categories=[{"id": n, "name": "a"} for n in range(50_001)]),
            "1 to 50,000",
        ),
        (lambda d: d["annotations"][0].update(segmentation=[[0, 0, 1e9, 0, 5, 5]]), "are huge"),
    ],
)
def test_annotations_past_a_limit(shapes, tmp_path, edit, message):
    with pytest.raises(DetlibError, match=message):
        COCODataset(*edited(shapes, tmp_path, edit).split("::"))


@pytest.mark.parametrize(
    ("read", "size", "message"),
    [
        (COCODataset, coco.MAX_FILE_BYTES, "limit of 4 GiB"),
        (images.read_image, images.MAX_FILE_BYTES, "limit of 2 GiB"),
        (engine.load_config, 2**20, "limit of 1 MiB"),
    ],
)
def test_files_past_a_limit(read, size, message):
    Path("sparse").touch()
    os.truncate("sparse", size + 1)
    with pytest.raises(DetlibError, match=message):
        read("sparse")


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    Path("huge.ppm").write_bytes(b"P6 %d %d 255 " % (side, side))
    with pytest.raises(DetlibError, match="limit of 160,000,000 pixels"):
        images.read_image("huge.ppm")


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "SEED: &a [*a]",
    ],
)
def test_a_config_that_expands_without_end(text):
    Path("c.yaml").write_text(text)
    with pytest.raises(DetlibError, match="expands to more than"):
        engine.load_config("c.yaml")


def test_settings_past_a_limit():
    with pytest.raises(DetlibError, match="MIN_SIZE_TRAIN must be at most 16,384"):
        engine.load_config(None, ["INPUT.MIN_SIZE_TRAIN", "80000"])


@pytest.mark.slow
def test_extreme_shapes_and_two_thousand_objects_train_and_test(cfg, tmp_path, shapes):
    sizes = [(1, 1), (3000, 2), (2, 3000), (400, 400)]

    def edit(data):
        data["images"] = [{"id": n, "file_name": f"{n}.png"} for n in range(len(sizes))]
        boxes = [(n, [0, 0, *size]) for n, size in enumerate(sizes)]
        boxes += [(3, [n % 50 * 8, n // 50 * 8, 6, 6]) for n in range(2000)]
        data["annotations"] = [
            {
                **_BOX,
                "image_id": n,
                "bbox": [x, y, w, h],
                "segmentation": [[x, y, x + w, y, x, y + h]],
            }
            for n, (x, y, w, h) in boxes
        ]

    for number, size in enumerate(sizes):
        Image.new("RGB", size).save(f"{number}.png")
    data = edited(shapes, tmp_path, edit).partition("::")[0]
    values = {"DATASETS.TRAIN": data, "DATASETS.TEST": data, "SOLVER.IMS_PER_BATCH": 6}
    cfg = changed(cfg, values | {"INPUT.ZOOM_TRAIN": (0.5, 1)})
    assert max(int(targets.valid.sum(1).max()) for _, targets in training_batches(cfg, 1)) == 2001
    scores = engine.train(changed(cfg, {"INPUT.ZOOM_TRAIN": (0.5, 2), "SOLVER.MAX_ITER": 2}))
    assert scores["edited"]["segm"]["AP"] >= 0
    assert all(
        row["loss"] > 0 and "skipped_steps" not in row for row in logged_rows(cfg.OUTPUT_DIR)
    )


def test_keeping_many_batches_needs_few_file_descriptors(cfg):
    cfg = changed(cfg, {"DATALOADER.NUM_WORKERS": 1, "SOLVER.IMS_PER_BATCH": 32})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        assert [len(targets) for _, targets, _ in list(make_data_loader(cfg))] == [32] * 4
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
