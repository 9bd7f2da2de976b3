"""A hand-written loop, and what a config reads."""

import builtins
import collections
import io
from pathlib import Path

import pytest
import torch

from detlib import engine, precision
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import weights
from detlib.data import make_data_loader
from detlib.errors import DetlibError
from detlib.modeling import build_detection_model
from detlib.solver import make_lr_scheduler, make_optimizer

from helpers import DEVICE, changed, edited, saved


def own_loop(cfg):
    strategy = precision.build(cfg.DTYPE, cfg.MODEL.DEVICE)
    torch.manual_seed(0)
    model = build_detection_model(cfg).to(strategy.device)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    checkpointer = DetectronCheckpointer(cfg, model, optimizer, scheduler, "own", strategy=strategy)
    checkpointer.load(cfg.MODEL.WEIGHT, use_latest=False)
    model = strategy.prepare(model, optimizer)
    step, losses = engine.TrainStep(cfg, model, strategy), []
    for images, targets, _ in make_data_loader(cfg):
        losses.append(step(images, targets))
        scheduler.step()
    checkpointer.save("model_final")
    return step, losses


@pytest.mark.parametrize("passes", [1, 2])
def test_a_loop_over_boxlists_gets_the_graphs(cfg, graphs, passes):
    values = {"MODEL.DEVICE": DEVICE, "DTYPE": "float32_ieee", "SOLVER.ACCUMULATE_STEPS": passes}
    values |= {"DATALOADER.ASPECT_RATIO_GROUPING": False, "SOLVER.MAX_ITER": 6}
    step, losses = own_loop(changed(cfg, values | {"SOLVER.BASE_LR": 0}))
    assert step.gradients.replays == 6 * passes - 3
    assert list(losses[0])[:3] == ["loss_classifier", "loss_box_reg", "loss_mask"]
    step.gradients.enabled = False
    batch = list(make_data_loader(changed(cfg, values)))[-1][:2]
    torch.testing.assert_close(
        step(*batch)["loss_mask"], losses[-1]["loss_mask"], atol=0.05, rtol=0
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "torchscript_half"])
def test_a_model_in_memory_scores_as_its_checkpoint_does(cfg, dtype):
    step, _ = own_loop(changed(cfg, {"DTYPE": dtype, "SOLVER.MAX_ITER": 12}))
    scores = engine.test(step.model)
    assert step.model.training
    assert scores["train"]["precision"]["strategy"] == dtype
    assert not Path(cfg.OUTPUT_DIR).exists()
    assert engine.test(step.model, overrides=["OUTPUT_DIR", "memory"]) == scores
    from_file = engine.test("own/model_final.pth")
    del from_file["train"]["source"]["weights"], from_file["train"]["source"]["weights_id"]
    assert from_file == scores
    results = [Path(f, "inference/train/bbox.json").read_text() for f in ("memory", "own")]
    assert results[0] == results[1] != "[]"
    with pytest.raises(DetlibError, match="NMS cannot be changed"):
        engine.test(step.model, overrides=["MODEL.ROI_HEADS.NMS", 0.1])


def test_a_model_that_no_strategy_has_prepared_is_scored_as_it_is(cfg):
    assert engine.test(build_detection_model(cfg))["train"]["precision"]["observed"] == "float32"


@pytest.fixture
def opened(monkeypatch):
    counts, real = collections.Counter(), io.open

    def counting(file, mode="r", *arguments, **options):
        if "r" in mode and str(file).endswith((".json", ".pth")):
            counts[Path(file).name] += 1
        return real(file, mode, *arguments, **options)

    monkeypatch.setattr(io, "open", counting)
    monkeypatch.setattr(builtins, "open", counting)
    return counts


@pytest.mark.parametrize("run", [engine.train, own_loop])
def test_each_file_is_read_once(cfg, checkpoint, opened, run):
    Path("start.pth").symlink_to(checkpoint)
    values = {"MODEL.WEIGHT": "start.pth", "DATASETS.TEST": (), "DATASETS.HOLD_OUT": 0.3}
    values |= {"SOLVER.MAX_ITER": 0, "SOLVER.MIN_ITER": 2, "SOLVER.EPOCHS": 0.1}
    run(changed(cfg, values | {"SOLVER.DECAY": "cosine", "SOLVER.VALIDATIONS": 2}))
    assert (opened["train.json"], opened["start.pth"]) == (1, 1)


def test_a_model_and_a_loader_agree_even_if_the_file_changes_between_them(cfg, shapes, tmp_path):
    cfg = changed(cfg, {"DATASETS.TRAIN": edited(shapes, tmp_path, lambda data: None)})
    model = build_detection_model(cfg)
    edited(shapes, tmp_path, lambda data: data["categories"].insert(0, {"id": 9, "name": "new"}))
    assert make_data_loader(cfg).dataset.classes == model.cfg.MODEL.CLASS_NAMES
    engine.train(cfg, skip_test=True)
    assert saved(cfg.OUTPUT_DIR)["classes"][0] == "new"


def test_building_any_upstream_or_shipped_model_reads_no_weights_and_no_data(
    reference, monkeypatch
):
    monkeypatch.setattr(weights, "locate_weights", lambda source: pytest.fail(source))
    files = [f for f in (reference / "upstream-configs").rglob("*.yaml") if "fbnet" not in f.name]
    assert len(files) == 59
    for file in files:
        assert engine.settle(engine.load_config(file)).INPUT.TO_BGR255
    shipped = build_detection_model(engine.load_config("finetune.yaml"))
    assert not shipped.cfg.MODEL.RESNETS.STRIDE_IN_1X1
