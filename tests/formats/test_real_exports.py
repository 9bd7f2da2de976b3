"""Files as labelling tools and people really save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detlib import engine
from detlib.config import default_config
from detlib.data import COCODataset, PascalVOCDataset
from detlib.data.from_config import open_datasets
from detlib.errors import DetlibError
from detlib.evaluation import evaluate

from helpers import changed, edited, logged_rows, train

BOX = [20, 10, 40, 30]


def one_image(*objects, categories=({"id": 1, "name": "thing"},), **image):
    Image.new("RGB", (96, 64)).save("a.png")
    contents = {
        "images": [{"id": 1, "file_name": "a.png", "width": 96, "height": 64} | image],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1} | row for row in objects],
        "categories": categories,
    }
    Path("a.json").write_text(json.dumps(contents))
    return COCODataset("a.json")


def test_cvats_painted_masks_are_trained(cfg, shapes, tmp_path):
    def painted(contents):
        sizes = {row["id"]: [row["height"], row["width"]] for row in contents["images"]}
        for row in contents["annotations"]:
            height, width = sizes[row["image_id"]]
            x, y, w, h = map(round, row["bbox"])
            counts = [x * height + y, *[h, height - h] * (w - 1), h]
            counts.append(height * width - sum(counts))
            row |= {"segmentation": {"size": [height, width], "counts": counts}, "iscrowd": 1}
            row["attributes"] = {"occluded": False}

    folder = train(cfg, {"DATASETS.TRAIN": edited(shapes, tmp_path, painted)})
    assert logged_rows(folder)[0]["loss_mask"] > 0.1


def test_an_object_with_a_box_and_a_painted_mask_trains_its_mask():
    rle = {"size": [64, 96], "counts": [20 * 64 + 10, *[30, 34] * 39, 30, 36 * 64 + 24]}
    dataset = one_image({"bbox": BOX}, {"bbox": BOX, "segmentation": rle, "iscrowd": 1})
    masks = dataset[0][1].get_field("masks").get_mask_tensor()
    assert (len(dataset[0][1]), masks.sum()) == (1, 40 * 30)


def test_a_turned_box_becomes_the_one_that_encloses_it():
    target = one_image({"bbox": BOX, "attributes": {"rotation": 90}})[0][1]
    assert target.convert("xywh").bbox[0].tolist() == pytest.approx([25, 5, 30, 40])


def test_an_ignored_object_is_not_trained_on():
    dataset = one_image({"bbox": BOX, "ignore": 1}, {"bbox": [1, 2, 9, 9], "ignore": 0})
    assert dataset[0][1].bbox.tolist() == [[1, 2, 9, 10]]


def test_perfect_keypoints_score_fully_when_the_area_is_zero():
    points = [25, 15, 2, 50, 30, 2]
    categories = [{"id": 1, "name": "thing", "keypoints": ["head", "tail"]}]
    dataset = one_image({"bbox": BOX, "keypoints": points, "area": 0}, categories=categories)
    row = {"category_id": 1, "score": 0.9, "keypoints": [25.1, 15, 1, 50, 30.1, 1]}
    metrics = evaluate(default_config(), dataset, {0: {"keypoints": [row]}})
    assert metrics["keypoints"]["AP"] == pytest.approx(1)


def test_a_category_that_is_repeated_is_one_class():
    assert one_image({"bbox": BOX}, categories=[{"id": 1, "name": "a"}] * 50).classes == ("a",)


XML = (
    '<?xml version="1.0" encoding="{}"?><annotation{}><filename>b.png</filename><object>'
    "<name>{}</name><bndbox><xmin>21</xmin><ymin>11</ymin><xmax>60</xmax><ymax>40</ymax></bndbox>"
    "</object></annotation>"
)


def write_voc(xml, image, text):
    for path in (Path("voc", xml), Path("voc", image)):
        path.parent.mkdir(parents=True, exist_ok=True)
    Path("voc", xml).write_bytes(text)
    Image.new("RGB", (96, 64)).save(Path("voc", image), "PNG")


@pytest.mark.parametrize(
    ("encoding", "namespace", "name"),
    [("GBK", "", "\u732b"), ("UTF-16", "", "caf\xe9"), ("utf-8", ' xmlns="urn:voc"', "thing")],
)
def test_the_xml_library_decodes(encoding, namespace, name):
    text = XML.format(encoding, namespace, name).encode(encoding)
    write_voc("Annotations/b.xml", "JPEGImages/b.png", text)
    dataset = PascalVOCDataset("voc")
    assert (dataset.classes, dataset[0][1].bbox.tolist()) == ((name,), [[20, 10, 59, 39]])


def test_an_unknown_encoding_is_named():
    write_voc("Annotations/b.xml", "JPEGImages/b.png", XML.format("ANSI", "", "a").encode())
    with pytest.raises(DetlibError, match="b.xml.*ANSI"):
        PascalVOCDataset("voc")


@pytest.mark.parametrize(
    ("entry", "image"),
    [("voc", "jpegimages/B.PNG"), ("voc/ImageSets/Main/Train.TXT", "JPEGImages/b.png"),
     ("voc::voc/photos", "photos/b.png")],
)  # fmt: skip
def test_voc_is_found_in_any_letter_case(cfg, entry, image):
    write_voc("annotations/b.XML", image, XML.format("utf-8", "", "thing").encode())
    Path("voc", image).with_suffix(".json").write_text("{}")
    Path("voc/ImageSets/Main").mkdir(parents=True)
    Path("voc/ImageSets/Main/Train.TXT").write_text("b\n")
    (dataset,) = open_datasets(changed(cfg, {"DATASETS.TRAIN": entry}), True)
    assert dataset[0][1].bbox.tolist() == [[20, 10, 59, 39]]


ZIGZAG = np.column_stack([np.arange(200) % 2 * 999_999, np.arange(200) % 64]).ravel().tolist()


@pytest.mark.parametrize(
    ("row", "image", "message"),
    [
        ({"segmentation": [ZIGZAG]}, {}, "polygon"),
        ({"bbox": [1e999, 0, 5, 5]}, {}, "a.json"),
        ({}, {"width": 1e30}, "width|size"),
        ({"segmentation": {"size": [1e30, 96], "counts": [1]}}, {}, "RLE"),
        ({"keypoints": 5}, {}, "keypoints"),
    ],
)
def test_absurd_values_get_a_message(row, image, message):
    with pytest.raises(DetlibError, match=message):
        one_image({"bbox": BOX} | row, **image)


def test_a_huge_class_name_gets_a_short_message():
    with pytest.raises(DetlibError, match="name") as raised:
        one_image({"bbox": BOX}, categories=[{"id": 1, "name": "x" * 2**21}])
    assert len(str(raised.value)) < 2000


def test_yaml_merges_work_and_an_absurd_seed_is_named():
    Path("a.yaml").write_text("TEST: &a {IMS_PER_BATCH: 4}\nSOLVER:\n  <<: [*a]\n  MAX_ITER: 7")
    assert engine.load_config("a.yaml").SOLVER.IMS_PER_BATCH == 4
    with pytest.raises(DetlibError, match="SEED"):
        engine.load_config("a.yaml", ["SEED", "1e30"])
