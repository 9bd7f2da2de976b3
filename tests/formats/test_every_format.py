"""YOLO, LabelMe, PNG masks and LVIS, each from its path alone."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detlib.config import load_config, resolve
from detlib.data.from_config import open_datasets, with_classes
from detlib.errors import DetlibError
from detlib.evaluation import evaluate
from detlib.structures.keypoint import PERSON_NAMES, mirror_order

from every_format import CLASSES, OBJECTS, WRITERS, bitmap, put, write_images, write_yolo_labels
from helpers import edit_in_place, perfect_results


def opened(entry, *overrides):
    values = ["DATASETS.TRAIN", [str(entry)], "MODEL.MASK_ON", True, "MODEL.DEVICE", "cpu"]
    cfg = resolve(load_config(None, [*values, *overrides]))
    return cfg, with_classes(cfg, open_datasets(cfg, True)[0])


def targets(entry, *overrides):
    dataset = opened(entry, *overrides)[1]
    names = [Path(dataset.get_img_info(i)["file_name"]).stem.lower() for i in range(len(dataset))]
    return {name: dataset[index][1] for index, name in enumerate(names)}


def assert_the_usual_targets(entry, masks=True):
    found = targets(entry)
    assert opened(entry)[1].classes == tuple(CLASSES)
    assert found.keys() == OBJECTS.keys()
    for name, rows in OBJECTS.items():
        boxes = torch.tensor([row[1:] for row in rows]).view(-1, 4) - torch.tensor([0.0, 0, 1, 1])
        torch.testing.assert_close(found[name].bbox, boxes, atol=1e-4, rtol=0)
        assert found[name].get_field("labels").tolist() == [row[0] + 1 for row in rows]
        assert found[name].has_field("masks") == masks
        for number, row in enumerate(rows if masks else ()):
            drawn = found[name].get_field("masks")[number].get_mask_tensor()
            assert np.array_equal(drawn.bool().numpy(), bitmap(*row[1:]))


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_targets_and_a_perfect_score(kind):
    WRITERS[kind]("set")
    assert_the_usual_targets("set", masks=kind != "yolo boxes")
    cfg, dataset = opened("set")
    metrics = evaluate(cfg, dataset, perfect_results(dataset))
    tasks = ["bbox"] if kind == "yolo boxes" else ["bbox", "segm"]
    assert [metrics[task]["AP"] for task in tasks] == pytest.approx([1] * len(tasks))


@pytest.mark.parametrize("kind", ["yolo", "darknet", "labelme", "masks"])
def test_files_as_people_save_them_read_as_clean_ones(kind):
    WRITERS[kind]("zip/set")
    for file in sorted(Path("zip").rglob("*.*")):
        if file.stem == "empty" and file.suffix != ".jpg":
            file.unlink()
            continue
        if file.suffix not in (".jpg", ".png"):
            text = "\ufeff\n" + file.read_text().replace("\n", " \n\n") + "\n"
            file.write_bytes(text.replace("\n", "\r\n").encode())
        file.rename(file.with_suffix(file.suffix.upper()))
    for folder in filter(Path.is_dir, list(Path("zip/set").iterdir())):
        folder.rename(folder.with_name(folder.name.title()))
    put("zip/set/dataset-metadata.json", "{}")
    put("zip/set/README.txt", "2 classes")
    assert_the_usual_targets("zip/set")
    assert_the_usual_targets("zip")


@pytest.mark.parametrize("kind", ["yolo", "darknet", "labelme", "masks"])
def test_an_image_finds_its_labels_however_their_accents_are_stored(kind):
    WRITERS[kind]("set")
    for file in list(Path("set").rglob("*.*")):
        if file.stem.split("_")[0] == "a":
            accented = "e\u0301" if file.suffix == ".jpg" else "\u00e9"
            file.rename(file.with_name(accented + file.name[1:]))
    assert len(targets("set")["e\u0301"]) == len(OBJECTS["a"])


@pytest.mark.parametrize(
    "places",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: C:\\Users\\me\\set\ntrain: train\\images\ntest:  # none",
        "path: ../datasets/set\ntrain: [train/images]\nval: train/images",
        "train: /content/drive/set/train/images",
        "train: list.txt",
    ],
)
def test_the_paths_in_a_yaml_file_may_be_those_of_another_machine(places):
    write_images("set/train/images")
    write_yolo_labels("set/train/labels")
    write_images("train/images")  # This is another dataset, which `..` must not lead to.
    put("set/list.txt", "./train/images/a.jpg\ndata/train/images/b.jpg\ntrain/images/empty.jpg")
    put("set/mine.yml", f"{places}\nnc: 2\nnames:\n  0: cat\n  1: no\n")
    for entry in ("set", "set/mine.yml", "set/train", "set/train/images"):
        assert_the_usual_targets(entry)


def test_yolo_keypoints_and_which_of_them_swap():
    write_images("set/images")
    put("set/labels/a.txt", "0 .5 .5 .5 .5 .5 .25 2 .25 .5 1 .75 .5 0")
    put("set/data.yaml", "train: images\nnames: [face]\nkpt_shape: [3, 3]\nflip_idx: [0, 2, 1]")
    points = targets("set", "MODEL.KEYPOINT_ON", True)["a"].get_field("keypoints")
    assert points.keypoints.tolist() == [[[40, 16, 2], [20, 32, 1], [0, 0, 0]]]
    assert mirror_order(points.names) == [0, 2, 1]

    put("set/labels/a.txt", "0 .5 .5 .5 .5 0 0" + " .5 .25" * 16)
    put("set/data.yaml", "train: images\nnames: [person]\nkpt_shape: [17, 2]")
    points = targets("set", "MODEL.KEYPOINT_ON", True)["a"].get_field("keypoints")
    assert points.keypoints[0, :2].tolist() == [[0, 0, 0], [40, 16, 2]]
    assert points.names == PERSON_NAMES


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/a.txt", "\n2 .5 .5 .1 .1", "a.txt, line 2: 2 is not one of the 2 classes"),
        ("labels/a.txt", "0 40 30 10 10", "not pixels"),
        ("labels/a.txt", "0 nan .5 .1 .1", "from 0 to 1"),
        ("labels/a.txt", "cat .5 .5 .1 .1", "expected numbers"),
        ("labels/a.txt", "0 .5 .5 .1 .1 .9", "it has 6 values"),
        ("data.yaml", "train: images\nnc: 3\nnames: [a, b]", "nc: 3, but names 2"),
        ("data.yaml", "train: gone\nnames: [a, b]", "names gone, which is not there"),
        ("data.yaml", "train: images\nnames: [a, b", "as a YOLO dataset"),
        ("data.yaml", "", "as a YOLO dataset"),
    ],
)
def test_a_fault_in_a_yolo_dataset_is_named(file, text, message):
    WRITERS["yolo"]("set")
    put(f"set/{file}", text)
    with pytest.raises(DetlibError, match=message):
        opened("set")


def test_each_kind_of_labelme_shape():
    WRITERS["labelme"]("set")
    patch = io.BytesIO()
    Image.fromarray(np.tril(np.ones((3, 3), np.uint8))).save(patch, "PNG")
    painted = {"shape_type": "mask", "mask": base64.b64encode(patch.getvalue()).decode()}
    shapes = [
        {"points": [[30, 20], [10, 5]], "shape_type": "rectangle"},
        {"points": [[50, 30], [53, 34]], "shape_type": "circle"},
        {"points": [[0, 0], [4, 0], [4, 4]], "group_id": 0},
        {"points": [[1, 1]], "shape_type": "point"},
        {"points": [[10, 10], [14, 10], [14, 14]], "group_id": 0},
        {"points": [[60, 50], [62, 52]], **painted},
        {"points": [[70, 0], [80, 0], [80, 9]], "label": "__ignore__"},
    ]
    shapes = [{"label": "cat", **shape} for shape in shapes]
    edit_in_place(Path("set/a.json"), lambda x: x.update(shapes=shapes, imagePath="..\\old.jpg"))
    target = targets("set")["a"]
    boxes = [[10, 5, 29, 19], [45, 25, 54, 34], [0, 0, 13, 13], [60, 50, 62, 52]]
    assert target.bbox.tolist() == boxes
    areas = target.get_field("masks").get_mask_tensor().sum((1, 2)).tolist()
    assert areas[::3] == [0, 6]
    assert areas[1] == pytest.approx(25 * np.pi, abs=3)
    assert opened("set")[1].classes == tuple(CLASSES)

    put("set/empty.json", "")
    with pytest.raises(DetlibError, match="empty.json: Expecting value"):
        opened("set")
    shutil.move("set/b.jpg", "b.jpg")
    with pytest.raises(DetlibError, match="b.json: its image b.jpg is missing"):
        opened("set")


def save_mask(name, values, mode=None):
    image = Image.fromarray(values)
    if mode == "P":
        image.putpalette(list(range(256)) * 3)
    Path(name).parent.mkdir(exist_ok=True)
    image.save(name)


@pytest.mark.parametrize("kind", ["16 bits", "colours", "palette", "beside"])
def test_masks_of_one_class_in_each_kind_of_png(kind):
    write_images("set/PNGImages")
    ids = sum(number * bitmap(*row[1:]) for number, row in enumerate(OBJECTS["a"], 1))
    if kind == "16 bits":
        save_mask("set/PedMasks/a_mask.png", (ids * 256).astype(np.uint16))
    elif kind == "colours":
        save_mask("set/masks/a.png", np.uint8([[0, 0, 0], [9, 0, 0], [0, 9, 0]])[ids])
    elif kind == "palette":
        ids[:2, :30] = 255
        save_mask("set/SegmentationObject/a.png", ids.astype(np.uint8), "P")
    else:
        save_mask("set/PNGImages/a_masks.png", ids.astype(np.uint8))
    found = targets("set")
    assert {name: len(x) for name, x in found.items()} == {"a": 2, "b": 0, "empty": 0}
    assert found["a"].bbox.tolist() == [[4, 6, 29, 39], [40, 10, 79, 63]]


def test_masks_that_do_not_tell_objects_apart_are_refused():
    write_images("set/images")
    both = sum(bitmap(*row[1:]) for row in OBJECTS["a"]).astype(np.uint8) * 255
    save_mask("set/masks/a.png", both)
    with pytest.raises(DetlibError, match="would train as one object"):
        opened("set")
    Image.fromarray(both).save("soft.jpg")
    Image.open("soft.jpg").save("set/masks/a.png")
    with pytest.raises(DetlibError, match="saved as a JPEG"):
        opened("set")


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("train/_annotations.csv", "filename,width", "CSV"),
        ("data.tfrecord", "", "TFRecord"),
        ("export.zip", "", "Unpack it"),
        ("annotations.xml", "<annotations><version/></annotations>", "CVAT"),
        ("via.json", json.dumps({"a": {"regions": [{"shape_attributes": {}}]}}), "VGG"),
        ("tasks.json", json.dumps([{"annotations": [{"from_name": "x"}]}]), "Label Studio"),
        ("ml.json", json.dumps([{"annotations": [{"coordinates": {}}]}]), "Create ML"),
        ("label_2/a.txt", "Car 0.0 0", "KITTI"),
        ("notes.md", "", "holds no labels in a format that detlib reads: COCO"),
    ],
)
def test_a_format_that_is_not_read_is_named(file, text, name):
    write_images("set")
    put(f"set/{file}", text)
    with pytest.raises(DetlibError, match=name):
        opened("set")
