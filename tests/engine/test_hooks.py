"""Hooks, what is built on them, and a user's own optimizer and scheduler."""

from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from detlib import Predictor, engine, solver
from detlib.engine import tester
from detlib.errors import DetlibError

from helpers import DEVICE, assert_identical, changed, logged_rows, saved, train

WEIGHT = "rpn.head.conv.weight"


class Recorder(engine.Hook):
    def __init__(self, stop_at=0):
        self.events, self.weights, self.steps, self.stop_at = [], [], 0, stop_at

    def before_train(self, run):
        self.events.append("start")
        self.weights.append(run.strategy.model_state()[WEIGHT].clone())
        self.run = run

    def after_step(self, run):
        self.steps += 1
        self.weights.append(run.strategy.model_state()[WEIGHT].clone())
        if run.iteration == self.stop_at:
            run.stop()

    def after_log(self, run, metrics):
        self.events.append(metrics)

    def after_validation(self, run, scores):
        self.events.append(f"{list(scores)} at {run.iteration}")

    def after_train(self, run):
        self.events.append("end")

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_hook_sees_the_run_stops_it_and_gets_its_state_back(cfg):
    cfg, first = changed(cfg, {"SOLVER.MAX_ITER": 8, "SOLVER.TEST_PERIOD": 3}), Recorder(stop_at=5)
    assert "bbox" in engine.train(cfg, hooks=[first])["train"]
    rows = logged_rows(cfg.OUTPUT_DIR)
    assert first.events == ["start", rows[0], "['train'] at 3", rows[1], "['train'] at 5", "end"]
    assert saved(cfg.OUTPUT_DIR)["iteration"] == 5
    second = Recorder()
    engine.train(cfg, hooks=[second])
    assert (second.steps, len(second.weights)) == (8, 4)


def test_a_hook_that_fails_loses_no_step_and_one_that_cannot_be_saved_fails_at_once(cfg):
    class Broken(Recorder):
        def after_log(self, run, metrics):
            raise ConnectionError("the logging server is down")

    class Unsavable(Recorder):
        def state_dict(self):
            return {"client": object()}

    hook = Broken()
    with pytest.raises(ConnectionError):
        engine.train(cfg, hooks=[hook])
    assert hook.events == ["start", "end"]
    assert saved(cfg.OUTPUT_DIR, "model_0000002")["iteration"] == 2
    hook = Unsavable()
    with pytest.raises(DetlibError, match=r"\['Unsavable'\]\['client'\] holds a object"):
        engine.train(cfg, hooks=[hook])
    assert hook.steps == 0
    with pytest.raises(DetlibError, match="must be an instance"):
        engine.train(cfg, hooks=[Recorder])


def expected_average(weights, decay):
    average, updates = weights[0], 0
    for before, now in zip(weights, weights[1:], strict=False):  # noqa: RUF007
        if not now.equal(before):  # A skipped step does not count.
            average = now.lerp(average, min(decay, (1 + updates) / (10 + updates)))
            updates += 1
    return average


@pytest.mark.parametrize("dtype", ["float32", "half"])
def test_the_average_is_validated_saved_and_resumed_exactly(cfg, dtype, shapes):
    values = {"SOLVER.EMA_DECAY": 0.3, "DTYPE": dtype, "MODEL.BACKBONE.NORM": "batch"}
    cfg, hook = changed(cfg, values | {"SOLVER.MAX_ITER": 12, "SOLVER.TEST_PERIOD": 5}), Recorder()
    scores = engine.train(cfg, hooks=[hook])
    whole = saved(cfg.OUTPUT_DIR)
    torch.testing.assert_close(whole["model"][WEIGHT], expected_average(hook.weights, 0.3))
    assert_identical(whole["trained_weights"][WEIGHT], hook.weights[-1])
    assert "backbone.body.stem.bn1.running_var" in whole["trained_weights"]
    results = Path(cfg.OUTPUT_DIR, "inference/train/bbox.json").read_text()
    assert engine.test(Path(cfg.OUTPUT_DIR, "model_final.pth"), None, ["OUTPUT_DIR", "t"]) == scores
    assert Path("t/inference/train/bbox.json").read_text() == results

    for steps in (7, 12):
        train(cfg, {"SOLVER.MAX_ITER": steps, "OUTPUT_DIR": "parts", "SOLVER.TEST_PERIOD": 0})
    for part in ("model", "trained_weights"):
        assert_identical(saved("parts")[part], whole[part])


def test_the_average_moves_inside_the_graphed_update(cfg, graphs):
    values = {"SOLVER.EMA_DECAY": 0.9, "SOLVER.MAX_ITER": 7, "MODEL.DEVICE": DEVICE}
    hook = Recorder()
    engine.train(changed(cfg, values), skip_test=True, hooks=[hook])
    assert hook.run.step.update.replays == 4
    expected = expected_average(hook.weights, 0.9).cpu()
    torch.testing.assert_close(saved(cfg.OUTPUT_DIR)["model"][WEIGHT], expected)


def test_early_stopping_counts_across_a_restart_and_stays_stopped(cfg, monkeypatch):
    hook, evaluate = Recorder(stop_at=5), tester.evaluate

    def scripted(*arguments):
        metrics = evaluate(*arguments)
        score = {2: 0.1, 4: 0.5, 10: 0.9}.get(hook.run.iteration, 0.3)
        metrics["bbox"]["AP"] = metrics["segm"]["AP"] = score
        return metrics

    monkeypatch.setattr(tester, "evaluate", scripted)
    cfg = changed(cfg, {"SOLVER.MAX_ITER": 20, "SOLVER.TEST_PERIOD": 2, "SOLVER.PATIENCE": 2})
    for reached in (5, 8, 8):
        engine.train(cfg, hooks=[hook])
        assert saved(cfg.OUTPUT_DIR)["iteration"] == reached
        hook.stop_at = 0
    assert saved(cfg.OUTPUT_DIR, "model_best")["iteration"] == 4
    assert Predictor(Path(cfg.OUTPUT_DIR, "model_final.pth")).classes


SCHEDULERS = {
    "one_cycle": lambda cfg, x: lr_scheduler.OneCycleLR(x, 0.01, total_steps=9),
    "exponential": lambda cfg, x: lr_scheduler.ExponentialLR(x, 0.8),
    "sequence": lambda cfg, x: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x), lr_scheduler.MultiStepLR(x, [1, 3])], [2]
    ),
    "plateau": lambda cfg, x: lr_scheduler.ReduceLROnPlateau(x, patience=0, threshold=0.9),
}


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        *((name, "steps") for name in solver.OPTIMIZERS if name not in ("SGD", "AdamW")),
        *(("SGD", name) for name in SCHEDULERS),
    ],
)
def test_any_optimizer_and_scheduler_resumes_exactly(cfg, monkeypatch, optimizer, scheduler):
    for name, build in SCHEDULERS.items():
        monkeypatch.setitem(solver.SCHEDULERS, name, build)
    values = {"SOLVER.OPTIMIZER": optimizer, "SOLVER.DECAY": scheduler, "SOLVER.BASE_LR": 1e-3}
    values |= {"SOLVER.MAX_ITER": 6, "SOLVER.TEST_PERIOD": 2 if scheduler == "plateau" else 0}
    cfg = changed(cfg, values | {"MODEL.MASK_ON": False})
    whole = train(cfg, {"OUTPUT_DIR": "whole"})
    engine.train(cfg, skip_test=True, hooks=[Recorder(stop_at=3)])
    assert_identical(saved(train(cfg))["model"], saved(whole)["model"])
    rates = [[row["lr"] for row in logged_rows(folder)] for folder in (cfg.OUTPUT_DIR, whole)]
    assert rates[0] == rates[1]
    assert len(set(rates[0])) > 1
