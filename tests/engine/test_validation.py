import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detlib import Predictor, engine
from detlib.errors import DetlibError

from families import family_values
from helpers import assert_identical, changed, saved, scripted_scores, train


def test_tensorboard_gets_losses_scores_by_class_and_pictures(cfg):
    scores = engine.train(changed(cfg, {"SOLVER.MAX_ITER": 6, "SOLVER.VALIDATIONS": 2}))["train"]
    events = EventAccumulator(cfg.OUTPUT_DIR).Reload()
    losses = events.Scalars("train/loss")
    assert [event.step for event in losses] == [3, 6]
    assert 0 < losses[1].value < losses[0].value
    assert events.Scalars("train/loss_mask")[0].value > 0
    assert events.Scalars("train/segm_by_class/star")[1].value == pytest.approx(
        scores["per_class"]["segm"]["star"]
    )
    assert len(events.Tags()["images"]) == 8


def test_the_best_checkpoint_survives_worse_scores_and_a_restart(cfg, monkeypatch):
    cfg = changed(cfg, {"SOLVER.TEST_PERIOD": 2, "SOLVER.CHECKPOINT_PERIOD": 2})
    # A resumed run validates the step that it resumes at once more.
    scripted_scores(monkeypatch, [0.1, 0.5, 0.2, 0.2, 0.3, 0.4, 0.4, 0.6])
    folder = train(cfg, {"SOLVER.MAX_ITER": 6})
    train(cfg, {"SOLVER.MAX_ITER": 10})
    assert_identical(saved(folder, "model_best")["model"], saved(folder, "model_0000004")["model"])
    train(cfg, {"SOLVER.MAX_ITER": 12})
    assert saved(folder, "model_best")["iteration"] == 12
    assert (folder / "last_checkpoint").read_text().endswith("model_final.pth")
    assert Predictor(folder / "model_best.pth").classes == ("disc", "triangle", "star")


@pytest.mark.parametrize(
    ("keep", "kept"), [(2, ["4", "5"]), (0, ["1", "2", "3", "4", "5"]), (1, ["5"])]
)
def test_the_limit_drops_only_old_periodic_checkpoints(cfg, keep, kept):
    values = {"SOLVER.CHECKPOINT_PERIOD": 1, "SOLVER.KEEP_CHECKPOINTS": keep, "SOLVER.MAX_ITER": 5}
    folder = train(cfg, values | {"SOLVER.TEST_PERIOD": 4})
    names = [path.stem.removeprefix("model_").lstrip("0") for path in sorted(folder.glob("*.pth"))]
    assert names == [*kept, "best", "final"]


@pytest.mark.parametrize("dtype", ["torchscript", "half"])
@pytest.mark.parametrize("family", ["retinanet", "masks_and_keypoints", "rpn"])
def test_validation_leaves_training_as_it_was(cfg, shapes, tmp_path, family, dtype):
    cfg = changed(cfg, family_values(family, shapes, tmp_path) | {"DTYPE": dtype})
    watched = train(cfg, {"SOLVER.TEST_PERIOD": 2, "OUTPUT_DIR": "watched"})
    assert_identical(saved(watched)["model"], saved(train(cfg))["model"])
    assert (watched / "model_best.pth").is_file()


def test_a_failed_validation_loses_no_progress(cfg, shapes, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    image = data / "train" / "0002.png"
    image.write_bytes(image.read_bytes()[:2000])
    with pytest.raises(DetlibError, match="0002.png cannot be read"):
        train(cfg, {"DATASETS.TEST": data / "train.json", "SOLVER.TEST_PERIOD": 3})
    assert [path.name for path in Path(cfg.OUTPUT_DIR).glob("*.pth")] == ["model_0000003.pth"]
