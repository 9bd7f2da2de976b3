"""O1 and O2 on NVIDIA's apex.amp, where that is installed.

Without a GPU, CPU tensors are made to report themselves as CUDA tensors, which is all that
apex's Python code checks.
"""

from pathlib import Path

import pytest
import torch

from detlib import engine, precision
from detlib.modeling import build_detection_model
from detlib.precision import apex_backend, contract

from helpers import DEVICE, assert_identical, changed, logged_rows, saved
from parity_cases import Case

pytestmark = [
    pytest.mark.skipif(not apex_backend.imports(), reason="apex.amp is not installed"),
    pytest.mark.parametrize("name", ["apex_O1", "apex_O2"]),
]


@pytest.fixture(autouse=True)
def _real_backend(monkeypatch):
    if DEVICE.type == "cuda":
        return
    true_type = torch.Tensor.type

    def cuda_type(self, *args, **kwargs):
        result = true_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    monkeypatch.setattr(torch.Tensor, "type", cuda_type)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    monkeypatch.setattr(torch.cuda, "IntTensor", torch.IntTensor)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(apex_backend, "is_available", lambda _: True)


@pytest.mark.parametrize("check", contract.CHECKS, ids=lambda check: check.__name__)
def test_contract(name, check):
    assert precision.build(name, DEVICE).backend == "apex.amp"
    check(name, DEVICE)


def test_geometry_and_statistics_stay_float32(name, cfg):
    model = build_detection_model(cfg).to(DEVICE)
    model.backbone.body.stem.bn1.running_var.fill_(1e-8)
    before = {key: buffer.clone() for key, buffer in model.named_buffers() if "like_" not in key}
    after = dict(precision.build(name, DEVICE).prepare(model).named_buffers())
    assert_identical({key: after[key] for key in before}, before)


def test_it_agrees_with_the_built_in_backend_and_checkpoints_move(name, cfg, monkeypatch):
    def train(folder, steps, real):
        with monkeypatch.context() as patch:
            patch.setattr(apex_backend, "is_available", lambda _: real)
            values = {"DTYPE": name, "OUTPUT_DIR": folder, "SOLVER.MAX_ITER": steps}
            engine.train(changed(cfg, values | {"MODEL.DEVICE": DEVICE, "SOLVER.BASE_LR": 0.002}))
        assert saved(folder)["precision"]["backend"] == ("apex.amp" if real else "torch")

    train("apex", 12, real=True)
    train("torch", 12, real=False)
    for steps, real in ((4, True), (8, False), (12, True)):
        train("both", steps, real)
    assert "(backend apex.amp)" in Path("apex/log.txt").read_text()
    for folder in ("apex", "both"):
        losses = [row["loss"] for row in logged_rows(folder)]
        assert losses == pytest.approx([row["loss"] for row in logged_rows("torch")], rel=0.02)
        torch.testing.assert_close(
            saved(folder)["model"], saved("torch")["model"], rtol=0, atol=1e-3
        )
        assert saved(folder)["precision"]["loss_scale"] == saved("torch")["precision"]["loss_scale"]
    masters = saved("apex")["model"]["rpn.head.conv.weight"]
    assert not masters.equal(masters.half().float())


def test_parity_ap(name, reference):
    case = Case(reference)
    overrides = ["DTYPE", name, "DATASETS.TEST", str(case.data), "MODEL.DEVICE", str(DEVICE)]
    metrics = engine.test(case.weights, case.config_file, overrides)["instances_val"]
    assert metrics["precision"]["observed"] == "float16"
    for task, expected in case.expected["coco_ap"].items():
        assert metrics[task]["AP"] == pytest.approx(expected["AP"], abs=0.02)
