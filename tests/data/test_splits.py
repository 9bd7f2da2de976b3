"""Datasets that bring their own splits."""

from pathlib import Path

import pytest

from detlib import engine
from detlib.config.catalog import dataset_names
from detlib.data.from_config import open_datasets
from detlib.errors import DetlibError

from every_format import WRITERS, put, write_images, write_yolo_labels
from helpers import read_json, saved, scripted_scores, tiny_config


def places(cfg, is_train):
    return [{Path(path).parent for path in x.paths} for x in open_datasets(cfg, is_train)]


def own_splits(entry, values=None):
    return tiny_config(
        entry, "run", {"DATASETS.TEST": (), "DATASETS.HOLD_OUT": 0.15} | (values or {})
    )


@pytest.mark.parametrize("kind", ["coco", "labelme", "masks", "yolo"])
def test_a_folder_of_splits_in_any_format(kind):
    for split in ("Train", "valid", "test"):
        WRITERS[kind](f"set/{split}")
    cfg = own_splits("set")
    found = [
        {folder.relative_to(Path("set").absolute()).parts[0] for folder in folders}
        for folders in places(cfg, True) + places(cfg, False)
    ]
    assert found == [{"Train"}, {"valid"}, {"test"}]
    assert dataset_names(cfg) == ["val", "test"]
    assert dataset_names(own_splits("set", {"DATASETS.TEST": "set::test"})) == ["test"]


@pytest.mark.parametrize("with_yaml", [True, False])
def test_splits_within_the_images_folder_and_one_that_has_no_labels(with_yaml):
    for split in ("train", "val"):
        write_images(f"set/images/{split}")
        write_yolo_labels(f"set/labels/{split}")
    write_images("set/images/test")
    if with_yaml:
        put("set/data.yaml", "train: images/train\nval: images/val\ntest: images/test\nnc: 2")
    cfg, images = own_splits("set"), Path("set/images").absolute()
    assert places(cfg, True) + places(cfg, False) == [{images / "train"}, {images / "val"}]


@pytest.mark.parametrize(("read", "unread"), [("train", "valid"), ("valid", "train")])
def test_a_split_whose_labels_cannot_be_read_is_not_passed_over(read, unread):
    WRITERS["coco"](f"set/{read}")
    write_images(f"set/{unread}")
    with pytest.raises(DetlibError, match=f"{unread} holds no labels.*name its file"):
        places(own_splits("set"), True)
    put(f"set/{unread}/labels.csv", "")
    with pytest.raises(DetlibError, match="is CSV"):
        places(own_splits("set"), True)


@pytest.mark.parametrize("val", ["vall/images", "../valid/images"])
def test_a_validation_split_that_the_yaml_file_misnames(val):
    for split in ("train", "val"):
        write_images(f"set/{split}/images")
        write_yolo_labels(f"set/{split}/labels")
    put("set/data.yaml", f"train: ../train/images\nval: {val}\nnc: 2")
    with pytest.raises(DetlibError, match=f"names {val}, which is not there"):
        places(own_splits("set"), True)


def test_the_test_split_is_scored_once_and_chooses_nothing(monkeypatch):
    for split in ("train", "valid", "test"):
        WRITERS["coco"](f"set/{split}")
    scripted_scores(monkeypatch, [0.5, 0.4, 0.9])
    scores = engine.train(own_splits("set", {"SOLVER.VALIDATIONS": 2}))
    assert {name: x["bbox"]["AP"] for name, x in scores.items()} == {"val": 0.4, "test": 0.9}
    assert saved("run", "model_best")["iteration"] == 2
    assert read_json("run/inference/test/metrics.json")["source"]["images_trained_on"] == 0
