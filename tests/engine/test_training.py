import logging
import shutil
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detlib import engine, precision
from detlib.data import annotated_dataset
from detlib.engine.step import TrainStep
from detlib.errors import DetlibError, NonFiniteError
from detlib.modeling import build_detection_model
from detlib.solver import make_optimizer

from helpers import (
    assert_identical,
    changed,
    edited,
    logged_rows,
    read_json,
    saved,
    tiny_arguments,
    train,
    training_batches,
)


def test_a_run_writes_its_files(cfg):
    scores = engine.train(changed(cfg, {"SOLVER.CHECKPOINT_PERIOD": 3, "DTYPE": "bfloat16"}))
    folder = Path(cfg.OUTPUT_DIR)
    assert sorted(p.name for p in folder.glob("*.pth")) == ["model_0000003.pth", "model_final.pth"]
    assert (folder / "last_checkpoint").read_text() == str(folder / "model_final.pth")
    final = saved(folder)
    assert (final["format_version"], final["iteration"]) == (2, 4)
    assert final["classes"] == ["disc", "triangle", "star"]
    assert final["precision"].items() >= {"strategy": "bfloat16", "backend": "torch"}.items()
    assert final["config"]["SOLVER"]["MAX_ITER"] == 4
    assert {tensor.dtype for tensor in final["model"].values()} == {torch.float32}
    assert engine.load_config(folder / "config.yml").DTYPE == "bfloat16"
    assert read_json(folder / "labels.json") == {"1": "disc", "2": "triangle", "3": "star"}

    log = (folder / "log.txt").read_text()
    assert "observed bfloat16 in the backbone and bfloat16 in the heads" in log
    assert "eta: 0:00:00  iter: 4  loss: " in log
    rows = logged_rows(folder)
    assert [row["iteration"] for row in rows] == [2, 4]
    assert rows[0].keys() >= {"loss", "loss_mask", "loss_rpn_box_reg", "lr", "images_per_second"}
    events = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])
    assert read_json(folder / "inference" / "train" / "metrics.json") == scores["train"]
    assert not torch.backends.cudnn.benchmark  # it would tune again for every shape
    assert scores["train"]["precision"] == {"strategy": "bfloat16", "observed": "bfloat16"}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"SOLVER.ACCUMULATE_STEPS": 2, "DATALOADER.NUM_WORKERS": 2},
        {"SOLVER.OPTIMIZER": "AdamW", "SOLVER.BASE_LR": 1e-3, "INPUT.ZOOM_TRAIN": (0.5, 2)},
        {"SOLVER.OPTIMIZER": "AdamW", "SOLVER.BASE_LR": 1e-3, "DTYPE": "half"},
        {"SOLVER.OPTIMIZER": "Muon", "SOLVER.BASE_LR": 1e-3, "DTYPE": "half"},
    ],
)
def test_ten_steps_a_restart_and_ten_more_equal_twenty(cfg, values):
    cfg = changed(cfg, {"SOLVER.STEPS": (15,), "INPUT.MIN_SIZE_TRAIN": (48, 64), **values})
    whole = train(cfg, {"SOLVER.MAX_ITER": 20, "OUTPUT_DIR": "whole"})
    shutil.move(train(cfg, {"SOLVER.MAX_ITER": 10}), "moved")
    torch.manual_seed(99)
    resumed = train(cfg, {"SOLVER.MAX_ITER": 20, "OUTPUT_DIR": "moved"})
    assert_identical(saved(resumed)["model"], saved(whole)["model"])
    assert_identical(saved(resumed)["optimizer"]["state"], saved(whole)["optimizer"]["state"])
    assert [r["loss"] for r in logged_rows(resumed)] == [r["loss"] for r in logged_rows(whole)]


def test_the_seed_decides_the_run_and_validation_does_not(cfg):
    def weights(name, values):
        return saved(train(cfg, {"OUTPUT_DIR": name, **values}))["model"]

    plain = weights("a", {})
    assert_identical(weights("b", {"SOLVER.TEST_PERIOD": 2}), plain)
    assert "train/segm/AP" in EventAccumulator("b").Reload().Tags()["scalars"]
    assert not weights("c", {"SEED": 1})["rpn.head.conv.weight"].equal(
        plain["rpn.head.conv.weight"]
    )


def test_accumulating_averages_the_parts_gradients(cfg):
    def update(parts):
        torch.manual_seed(0)
        model, strategy = build_detection_model(cfg), precision.build("float32", "cpu")
        before = model.rpn.head.conv.weight.detach().clone()
        optimizer = make_optimizer(cfg, model)

        def seeded():
            for part in parts:
                torch.manual_seed(0)
                yield part

        split = changed(cfg, {"SOLVER.ACCUMULATE_STEPS": len(parts)})
        TrainStep(split, strategy.prepare(model, optimizer), strategy).run(seeded())
        return model.rpn.head.conv.weight.detach() - before

    cfg = changed(cfg, {"SOLVER.CLIP_GRAD_NORM": 0, "SOLVER.BASE_LR": 1})
    first, second = training_batches(cfg, 2)
    torch.testing.assert_close(update([first, second]), (update([first]) + update([second])) / 2)


def test_on_resuming_the_config_decides_the_rate(cfg, caplog):
    train(cfg)
    with caplog.at_level(logging.INFO):
        folder = train(cfg, {"SOLVER.MAX_ITER": 6, "SOLVER.BASE_LR": 0.003, "SOLVER.STEPS": (5,)})
    assert logged_rows(folder)[-1]["lr"] == pytest.approx(0.0003)
    assert "SOLVER.BASE_LR: 0.01 -> 0.003" in caplog.text


@pytest.mark.parametrize(
    "names", [["disc", "triangle", "star"], ["a", "b", "c"], ["a", "b", "c", "d"]]
)
def test_fine_tuning_starts_at_step_zero_and_renews_only_other_classes(
    cfg, shapes, checkpoint, tmp_path, names
):
    def edit(data):
        data["categories"] = [{"id": n, "name": name} for n, name in enumerate(names, 1)][::-1]

    data = edited(shapes, tmp_path, edit)
    folder = train(cfg, {"DATASETS.TRAIN": data, "MODEL.WEIGHT": checkpoint, "SOLVER.BASE_LR": 0})
    tuned, source = saved(folder), torch.load(checkpoint)["model"]
    assert [row["iteration"] for row in logged_rows(folder)] == [2, 4]
    renewed = {
        key.split(".")[-2] for key, value in source.items() if not value.equal(tuned["model"][key])
    }
    assert renewed == (set() if "disc" in names else {"cls_score", "bbox_pred", "mask_fcn_logits"})
    assert tuned["classes"] == (names if "disc" in names else names[::-1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"SOLVER.BASE_LR": 0.5}, "already holds a finished run"),
        ({"SOLVER.MAX_ITER": 9, "MODEL.WEIGHT": "other.pth"}, "already holds a run"),
        ({"SOLVER.MAX_ITER": 9, "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 8}, "does not fit"),
        ({"SOLVER.MAX_ITER": 9, "MODEL.MASK_ON": False}, "already holds a run"),
        ({"SOLVER.MAX_ITER": 9, "MODEL.RPN.ASPECT_RATIOS": 2}, "already holds a run"),
        ({"SOLVER.MAX_ITER": 9, "SOLVER.OPTIMIZER": "AdamW"}, "cannot be resumed with AdamW"),
    ],
)
def test_another_run_in_a_used_folder_is_refused(cfg, values, message):
    folder = train(cfg)
    before = {name: (folder / name).read_bytes() for name in ("model_final.pth", "config.yml")}
    with pytest.raises(DetlibError, match=message):
        train(cfg, values)
    assert {name: (folder / name).read_bytes() for name in before} == before


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(cfg):
    folder = train(cfg)
    good = (folder / "model_final.pth").read_bytes()
    values = {"SOLVER.BASE_LR": 1e12, "SOLVER.MAX_ITER": 30, "SOLVER.CHECKPOINT_PERIOD": 7}
    with pytest.raises(
        NonFiniteError, match=r"since iteration 6, in loss_\w+.* on the images 00\d\d.png"
    ):
        train(cfg, values)
    assert [path.read_bytes() for path in folder.glob("*.pth")] == [good]


def test_crowds_and_empty_images_train_as_background(cfg, shapes, tmp_path):
    def edit(data):
        data["annotations"] = [{**row, "iscrowd": 1} for row in data["annotations"][:9]]
        data["annotations"].append(data["annotations"][0] | {"iscrowd": 0})

    folder = train(cfg, {"DATASETS.TRAIN": edited(shapes, tmp_path, edit)})
    assert saved(folder)["iteration"] == 4
    assert any(row["loss"] > 0 == row["loss_mask"] for row in logged_rows(folder))


def test_a_cut_off_image_is_named_and_progress_saved(cfg, shapes, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    image = data / "train" / "0002.png"
    image.write_bytes(image.read_bytes()[:2000])
    values = {
        "DATASETS.TRAIN": data / "train.json",
        "SOLVER.MAX_ITER": 20,
        "DATALOADER.NUM_WORKERS": 1,
    }
    with pytest.raises(DetlibError, match=r"^The image \S+0002.png cannot be read"):
        train(cfg, values)
    assert len(list(Path(cfg.OUTPUT_DIR).glob("model_0*.pth"))) == 1


def test_a_head_without_labels_is_left_out(cfg, shapes, tmp_path, caplog):
    data = edited(
        shapes, tmp_path, lambda d: [row.update(segmentation=[]) for row in d["annotations"]]
    )
    with pytest.raises(DetlibError, match="Set MODEL.MASK_ON False"):
        train(cfg, {"DATASETS.TRAIN": data, "MODEL.CLASS_NAMES": ["disc", "triangle", "star"]})
    folder = train(cfg, {"DATASETS.TRAIN": data})
    assert "no masks, so the model gets no head" in caplog.text
    assert "loss_mask" not in logged_rows(folder)[0]
    scores = engine.test(folder / "model_final.pth", "demo_shapes.yaml", tiny_arguments(data, "t"))
    assert list(scores["edited"]["per_class"]) == ["bbox"]


def test_the_log_says_when_the_model_waits_for_data(cfg, monkeypatch, caplog):
    read = annotated_dataset.read_image
    monkeypatch.setattr(
        annotated_dataset, "read_image", lambda *args: (time.sleep(0.2), read(*args))[1]
    )
    train(cfg, {"SOLVER.LOG_PERIOD": 1})
    assert caplog.text.count("is waiting for data") == 1
