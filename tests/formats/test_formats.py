"""Pascal VOC and Cityscapes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detlib import engine
from detlib.data import PascalVOCDataset
from detlib.data.from_config import open_datasets
from detlib.errors import DetlibError
from detlib.evaluation.proposals import proposal_recall
from detlib.evaluation.voc import voc_scores

from helpers import changed, saved


def write_voc(objects):
    folder = Path("datasets/voc/VOC2007")
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    Image.new("RGB", (100, 80)).save(folder / "JPEGImages" / "a.jpg")
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format
    part = f"<part><name>head</name><bndbox>{corners(1, 1, 2, 2)}</bndbox></part>"
    rows = [
        f"<object><name>{name}</name>{part}<difficult>{hard}</difficult><bndbox>{corners(*box)}</bndbox></object>"
        for name, box, hard in objects
    ]
    (folder / "Annotations" / "a.xml").write_text(f"<annotation>{''.join(rows)}</annotation>")
    (folder / "ImageSets/Main/test.txt").write_text("a\r\n\r\n")
    return folder


CATS = [("cat", (1, 1, 10, 10), 0), ("Cat", (21, 21, 40, 40), 0), ("cat", (51, 51, 70, 70), 1)]


def test_voc_boxes_and_its_eleven_point_ap():
    dataset = PascalVOCDataset(write_voc(CATS), "test")
    target = dataset[0][1]
    assert target.bbox.tolist() == [[0, 0, 9, 9], [20, 20, 39, 39]]
    assert target.get_field("labels").tolist() == [8, 8]

    def score(*boxes):
        rows = [
            {"image_id": 0, "category_id": 8, "bbox": box, "score": -n}
            for n, box in enumerate(boxes)
        ]
        return voc_scores(dataset, rows)[0]["mAP"]

    first, second, difficult = [0, 0, 10, 10], [20, 20, 20, 20], [50, 50, 20, 20]
    assert score(difficult, first, second) == 1
    assert score(first, first, second) == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert score([0, 0, 10, 5]) == pytest.approx(6 / 11)
    assert score([0, 0, 10, 4.9]) == score() == 0  # with the +1 twice, this would be a hit


def test_proposal_recall():
    dataset = PascalVOCDataset(write_voc(CATS), "test")
    misses = [[90, 0, 99, 9]] * 99
    recall = proposal_recall(
        dataset, {0: np.array([[0, 0, 9, 7.2], *misses, [20, 20, 39, 39]], np.float32)}
    )
    assert recall["AR@100"] == pytest.approx(0.7 / 2)
    assert recall["ARs@1000"] == pytest.approx(1.7 / 2)
    assert recall["ARl@100"] == -1


def test_voc_by_its_catalog_name(cfg):
    write_voc(CATS)
    values = {
        "DATASETS.TRAIN": "voc_2007_test",
        "DATASETS.TEST": "voc_2007_test",
        "MODEL.MASK_ON": False,
    }
    assert "mAP" in engine.train(changed(cfg, values))["voc_2007_test"]["voc"]
    assert len(saved(cfg.OUTPUT_DIR)["classes"]) == 20
    assert (
        Path(cfg.OUTPUT_DIR, "inference/voc_2007_test/result.txt").read_text().startswith("mAP: ")
    )


def test_voc_with_own_classes_or_a_broken_file():
    folder = write_voc([("widget", (1, 1, 9, 9), 0), ("bolt", (1, 1, 9, 9), 0)])
    assert PascalVOCDataset(folder).classes == ("bolt", "widget")
    (folder / "Annotations" / "b.xml").write_text(
        "<annotation><object><name>x</name></object></annotation>"
    )
    with pytest.raises(DetlibError, match="b.xml: an object has no bndbox/xmin"):
        PascalVOCDataset(folder)


@pytest.mark.parametrize("mode", ["poly", "mask"])
def test_cityscapes_from_its_own_folders(cfg, mode):
    things = [
        ("road", 7, (0, 0, 96, 48)),
        ("car", 26000, (8, 8, 40, 30)),
        ("cargroup", 26, (44, 0, 60, 10)),
        ("pole", 17, (20, 0, 24, 48)),
        ("caravan", 29000, (44, 24, 60, 44)),
    ]
    things.append(("bicycle", 33001, (70, 20, 96, 48)))
    ids, objects = np.zeros((48, 96), np.uint16), []
    for label, value, (x1, y1, x2, y2) in things:
        ids[y1:y2, x1:x2] = value
        corners = [[x1, y1], [x2 - 1, y1], [x2 - 1, y2 - 1], [x1, y2 - 1]]
        objects.append({"label": label, "polygon": corners})
    images, labels = (
        Path("datasets/cityscapes", kind, "val", "ulm") for kind in ("leftImg8bit", "gtFine")
    )
    images.mkdir(parents=True)
    labels.mkdir(parents=True)
    Image.new("RGB", (96, 48)).save(images / "ulm_1_leftImg8bit.png")
    Image.fromarray(ids).save(labels / "ulm_1_gtFine_instanceIds.png")
    (labels / "ulm_1_gtFine_polygons.json").write_text(json.dumps({"objects": objects}))

    name = f"cityscapes_{mode}_instance_minival"
    cfg = changed(
        cfg, {"DATASETS.TRAIN": name, "DATASETS.TEST": name, "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 11}
    )
    target = open_datasets(cfg, is_train=True)[0][0][1]
    assert target.bbox.tolist() == [[8, 8, 39, 29], [44, 24, 59, 43], [70, 20, 95, 47]]
    assert target.get_field("labels").tolist() == [3, 6, 10]
    assert (
        target.get_field("masks").get_mask_tensor().numpy()
        == [ids == n for n in (26000, 29000, 33001)]
    ).all()
    assert engine.train(cfg)[name]["per_class"]["segm"].keys() == {"car", "bicycle"}
