"""A run knows what it was trained on, and its scores say what they are scores of."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from detlib import Predictor, engine
from detlib.config import resolve
from detlib.demo.shapes import write_shapes
from detlib.errors import BadImage, ChangedData, DetlibError

from helpers import (
    assert_identical,
    changed,
    edit_in_place,
    edited,
    read_json,
    run,
    saved,
    scripted_scores,
    tiny_arguments,
    train,
)


@pytest.fixture
def export(shapes, tmp_path):
    return shutil.copytree(shapes.parent, tmp_path / "export") / "train.json"


def drop_image(contents, name):
    (image,) = [row for row in contents["images"] if row["file_name"] == name]
    contents["images"].remove(image)
    contents["annotations"] = [x for x in contents["annotations"] if x["image_id"] != image["id"]]


CHANGES = {
    "a box moves": lambda d: d["annotations"][0]["bbox"].__setitem__(0, 1.5),
    "a mask moves": lambda d: d["annotations"][0]["segmentation"][0].__setitem__(0, 1.5),
    "a class changes": lambda d: d["categories"][0].update(name="coin"),
    "an image goes": lambda d: drop_image(d, "0003.png"),
}


@pytest.mark.parametrize("change", [*CHANGES, "pixels change"])
def test_changed_data_is_refused_and_the_run_stays_as_it_was(cfg, export, change):
    cfg = changed(cfg, {"DATASETS.TRAIN": export, "SOLVER.MAX_ITER": 1})
    folder = train(cfg)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    if change in CHANGES:
        edit_in_place(export, CHANGES[change])
    else:
        image = export.with_suffix("") / "0001.png"
        Image.open(image).rotate(180).save(image)
    for steps in (1, 2):
        with pytest.raises(ChangedData, match="holds a run on other data"):
            train(cfg, {"SOLVER.MAX_ITER": steps})
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_refusal_gives_the_command_that_fine_tunes(export, capsys):
    command = ["train", "--skip-test", "--config-file", "demo_shapes.yaml"]
    command += tiny_arguments(export, "run")
    assert run(*command) == 0
    edit_in_place(export, CHANGES["a class changes"])
    assert run(*command) == 1
    assert run(*shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 0
    assert saved("run_2")["classes"] == ["coin", "triangle", "star"]


def test_the_same_data_may_move_and_be_saved_in_another_order(cfg, export):
    whole = train(cfg, {"OUTPUT_DIR": "whole"})
    train(cfg, {"SOLVER.MAX_ITER": 2})
    assert_identical(saved(train(cfg, {"DATASETS.TRAIN": export}))["model"], saved(whole)["model"])
    edit_in_place(export, lambda d: d["annotations"].reverse())
    assert saved(train(cfg, {"DATASETS.TRAIN": export}))["iteration"] == 4


@pytest.mark.parametrize("remedy", ["repair", "remove"])
def test_a_run_goes_on_once_the_image_that_stopped_it_is_dealt_with(cfg, shapes, export, remedy):
    cfg = changed(cfg, {"DATASETS.TRAIN": export, "SOLVER.MAX_ITER": 8})
    image = export.with_suffix("") / "0002.png"
    image.write_bytes(image.read_bytes()[:2000])
    with pytest.raises(BadImage):
        train(cfg)
    assert Path(cfg.OUTPUT_DIR, "last_checkpoint").exists()
    if remedy == "repair":
        shutil.copy(shapes.with_suffix("") / image.name, image)
    else:
        edit_in_place(export, lambda d: drop_image(d, image.name))
    assert saved(train(cfg))["iteration"] == 8


@pytest.mark.parametrize("change", ["renamed", "smaller"])
def test_the_best_weights_survive_a_change_to_the_test_set(cfg, export, monkeypatch, change):
    cfg = changed(cfg, {"DATASETS.TEST": export, "SOLVER.TEST_PERIOD": 2})
    # Only on other data is the old best scored again, and there it gets 0.5.
    again = [0.5] if change == "smaller" else []
    scripted_scores(monkeypatch, [0.9, 0.1, *again, 0.2, 0.3])
    folder = train(cfg)
    if change == "smaller":
        edit_in_place(export, CHANGES["an image goes"])
    else:
        cfg.DATASETS.TEST = (f"{shutil.copy(export, 'other.json')}::{export.with_suffix('')}",)
    train(cfg, {"SOLVER.MAX_ITER": 6})
    assert saved(folder, "model_best")["iteration"] == 2


def test_new_weights_win_if_the_old_best_does_worse_on_the_new_test_set(cfg, export, monkeypatch):
    cfg = changed(cfg, {"DATASETS.TEST": export, "SOLVER.TEST_PERIOD": 2})
    scripted_scores(monkeypatch, [0.9, 0.1, 0.25, 0.2, 0.3])
    train(cfg)
    edit_in_place(export, CHANGES["an image goes"])
    assert saved(train(cfg, {"SOLVER.MAX_ITER": 6}), "model_best")["iteration"] == 6


def test_a_runs_folder_stands_for_its_best_weights(cfg, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        scripted_scores(patch, [0.9, 0.1])
        folder = train(cfg, {"SOLVER.TEST_PERIOD": 2})
    best = folder / "model_best.pth"
    assert str(best) in caplog.messages[-2]
    assert Predictor(folder).source["weights"] == str(best)
    assert engine.test(folder)["train"]["source"]["weights"] == str(best)
    best.unlink()
    assert Predictor(folder).source["weights"] == str(folder / "model_final.pth")


def test_scores_count_the_test_images_that_were_trained_on(cfg, shapes, tmp_path, caplog):
    """One is the same file under another name, and one was saved again as a JPEG."""
    test = write_shapes(tmp_path, "val", 4, seed=9)
    shutil.copy(shapes.with_suffix("") / "0001.png", tmp_path / "val" / "copy.png")
    Image.open(shapes.with_suffix("") / "0002.png").save(tmp_path / "val" / "again.jpg")
    source = read_json(shapes)

    def repeat(contents):
        for image, name in zip(source["images"], ["copy.png", "again.jpg"], strict=False):
            contents["images"].append(image | {"id": image["id"] + 50, "file_name": name})
            rows = [row for row in source["annotations"] if row["image_id"] == image["id"]]
            contents["annotations"] += [row | {"image_id": image["id"] + 50} for row in rows]

    edit_in_place(test, repeat)
    scores = engine.train(changed(cfg, {"DATASETS.TEST": test}))["val"]
    assert scores["source"]["images_trained_on"] == 2
    lines = [line for line in caplog.messages if line.startswith(("bbox ", "segm "))]
    assert [line.endswith("(2 of these 6 images were trained on)") for line in lines] == [True] * 2
    assert engine.test(cfg.OUTPUT_DIR)["val"] == scores
    assert read_json(Path(cfg.OUTPUT_DIR, "inference", "val", "metrics.json")) == scores
    assert run("check-data", shapes, test) == 0
    assert "also trained on:\n  - copy.png\n  - again.jpg" in caplog.text


def test_a_fine_tuned_model_remembers_what_its_start_was_trained_on(cfg, checkpoint, tmp_path):
    other = write_shapes(tmp_path, "other", 4, seed=9)
    scores = engine.train(changed(cfg, {"DATASETS.TRAIN": other, "MODEL.WEIGHT": checkpoint}))
    assert scores["train"]["source"]["images_trained_on"] == 12


def test_fine_tuning_keeps_each_known_classs_rows(cfg, shapes, checkpoint, tmp_path):
    def one_more(contents):
        contents["categories"].insert(0, {"id": 0, "name": "ring"})
        contents["annotations"][0]["category_id"] = 0

    values = {"DATASETS.TRAIN": edited(shapes, tmp_path, one_more), "MODEL.WEIGHT": checkpoint}
    new = saved(train(cfg, values | {"SOLVER.BASE_LR": 1e-30, "SOLVER.MAX_ITER": 1}))
    old = saved(checkpoint.parent)
    assert new["classes"] == ["ring", "disc", "triangle", "star"]
    for layer in (
        "box.predictor.cls_score",
        "box.predictor.bbox_pred",
        "mask.predictor.mask_fcn_logits",
    ):
        before, after = (x["model"][f"roi_heads.{layer}.weight"] for x in (old, new))
        torch.testing.assert_close(after.unflatten(0, (5, -1))[[0, 2, 3, 4]].flatten(0, 1), before)


def crowded(contents):
    row = {"category_id": 1, "bbox": [5, 5, 9, 9]}
    contents["annotations"] = [row | {"id": n, "image_id": 1 + n % 2} for n in range(454)]


def test_limits_follow_the_data_unless_the_user_has_set_them(shapes, tmp_path):
    def limits(*overrides):
        cfg = resolve(
            engine.load_config("e2e_faster_rcnn_R_50_FPN_1x.yaml", [*offline, *overrides])
        )
        return cfg.MODEL.ROI_HEADS.DETECTIONS_PER_IMG, cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TEST

    offline = ["MODEL.WEIGHT", "", "DATASETS.TEST", ()]
    assert limits("DATASETS.TRAIN", shapes) == (100, 1000)
    data = ["DATASETS.TRAIN", edited(shapes, tmp_path, crowded)]
    assert limits(*data) == (454, 1135)
    assert limits(*data, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 100) == (100, 1135)


def test_a_class_with_no_masks_gets_none(cfg, shapes, tmp_path):
    def boxes_for_stars(contents):
        for row in contents["annotations"]:
            if row["category_id"] == 3:
                del row["segmentation"]

    values = {"DATASETS.TRAIN": edited(shapes, tmp_path, boxes_for_stars)}
    values |= {"MODEL.ROI_HEADS.SCORE_THRESH": 0, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 300}
    found = Predictor(train(cfg, values))(shapes.with_suffix("") / "0001.png")
    stars = found.labels == 3
    assert stars.any()
    assert not found.masks[stars].any()


def test_a_format_1_run_keeps_its_split_its_limits_and_its_depth(cfg, tmp_path):
    data = write_shapes(tmp_path, "all", 20, seed=0)
    cfg = changed(cfg, {"DATASETS.TRAIN": data, "DATASETS.TEST": (), "DATASETS.HOLD_OUT": 0.3})
    folder = train(cfg, {"SOLVER.MAX_ITER": 2})
    contents = saved(folder) | {"format_version": 1}
    del contents["data"], contents["config"]["INPUT"]["BIT_DEPTH"]
    torch.save(contents, folder / "model_final.pth")
    edit_in_place(data, lambda d: d["annotations"].extend(d["annotations"] * 60))
    resumed = saved(train(cfg))
    assert resumed["iteration"] == 4
    assert resumed["config"]["INPUT"]["BIT_DEPTH"] == 16
    assert resumed["config"]["MODEL"]["RPN"] == contents["config"]["MODEL"]["RPN"]
    assert resumed["data"]["held_out"] == [
        [
            "0003.png",
            "0004.png",
            "0005.png",
            "0014.png",
            "0015.png",
            "0016.png",
            "0018.png",
            "0019.png",
        ]
    ]


def test_the_share_held_out_cannot_change_within_a_run(cfg):
    cfg = changed(cfg, {"DATASETS.TEST": (), "DATASETS.HOLD_OUT": 0.25})
    train(cfg, {"SOLVER.MAX_ITER": 1})
    with pytest.raises(DetlibError, match="DATASETS.HOLD_OUT: 0.25 -> 0.5"):
        train(cfg, {"DATASETS.HOLD_OUT": 0.5})
