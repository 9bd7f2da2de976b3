"""The images that are held out: enough of them, sound for each class, and never copies."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from detlib import engine
from detlib.data.from_config import open_splits
from detlib.demo.shapes import write_shapes

from helpers import changed, edit_in_place, read_json


def holding_out(cfg, data, share):
    return changed(cfg, {"DATASETS.TRAIN": data, "DATASETS.TEST": (), "DATASETS.HOLD_OUT": share})


def sides(cfg):
    return [
        {dataset.get_img_info(index)["file_name"] for index in range(len(dataset))}
        for (dataset,) in open_splits(cfg, [True, False])
    ]


def test_any_names_give_the_share_that_was_asked_for(cfg, tmp_path):
    data = write_shapes(tmp_path, "all", 18, seed=0)

    def renumber(contents):
        for number, row in enumerate(contents["images"]):
            Path("all", row["file_name"]).rename(f"all/{number}.jpg")
            row["file_name"] = f"{number}.jpg"

    edit_in_place(data, renumber)
    trained, tested = sides(holding_out(cfg, data, 0.15))
    assert (len(trained), len(tested), trained & tested) == (15, 3, set())


def test_copies_stay_on_one_side(cfg, tmp_path):
    data = write_shapes(tmp_path, "all", 20, seed=0)

    def repeat(contents):
        for row in list(contents["images"]):
            name, original = f"copy-{row['file_name']}", Path("all", row["file_name"])
            if row["id"] % 2:
                shutil.copy(original, original.with_name(name))
            else:
                Image.open(original).save(original.with_name(name), "JPEG")
            contents["images"].append(row | {"id": -row["id"], "file_name": name})
        contents["annotations"] += [
            x | {"image_id": -x["image_id"]} for x in contents["annotations"]
        ]

    edit_in_place(data, repeat)
    _, tested = sides(holding_out(cfg, data, 0.3))
    assert len(tested) == 12
    assert len({name.removeprefix("copy-") for name in tested}) == 6


@pytest.mark.parametrize("first", range(1, 12, 2))
def test_a_rare_class_is_on_both_sides_and_a_unique_one_is_trained_on(cfg, tmp_path, first):
    data = write_shapes(tmp_path, "all", 14, seed=0)

    def rare(contents):
        contents["categories"] += [{"id": 8, "name": "rare"}, {"id": 9, "name": "unique"}]
        for offset, category in enumerate([8, 8, 9]):
            row = {"image_id": first + offset, "category_id": category}
            contents["annotations"].append(contents["annotations"][0] | row)

    edit_in_place(data, rare)
    trained, tested = sides(holding_out(cfg, data, 0.15))
    assert len(tested & {f"{first:04d}.png", f"{first + 1:04d}.png"}) == 1
    assert f"{first + 2:04d}.png" in trained


def test_the_run_records_its_split_and_a_fine_tune_tests_on_unseen_images(cfg, tmp_path):
    cfg = holding_out(cfg, write_shapes(tmp_path, "all", 40, seed=0), 0.25)
    trained, tested = sides(cfg)
    scores = engine.train(cfg)
    (split,) = read_json(Path(cfg.OUTPUT_DIR, "split.json"))
    assert (set(split["trained_on"]), set(split["held_out"]), len(tested)) == (trained, tested, 10)
    assert scores["all_held_out"]["source"]["images_trained_on"] == 0
    write_shapes(tmp_path, "all", 60, seed=0)
    assert engine.test(cfg.OUTPUT_DIR) == scores
    _, now_tested = sides(changed(cfg, {"MODEL.WEIGHT": cfg.OUTPUT_DIR}))
    assert (len(now_tested), now_tested & trained) == (15, set())


def test_no_best_weights_are_chosen_on_training_images(cfg, tmp_path, caplog):
    cfg = holding_out(cfg, write_shapes(tmp_path, "few", 3, seed=0), 0.25)
    assert list(engine.train(changed(cfg, {"SOLVER.TEST_PERIOD": 2}))) == ["few_trained_on"]
    assert "too few images" in caplog.text
    assert not Path(cfg.OUTPUT_DIR, "model_best.pth").exists()
