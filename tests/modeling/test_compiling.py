"""MODEL.COMPILE. The graphs are traced as ever, but run as they are, to spare the C++ compiler."""

import functools

import pytest
import torch

from detlib import Predictor, precision
from detlib.errors import DetlibError
from detlib.precision import registry

from helpers import changed, logged_rows, train


@pytest.fixture
def traced(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield graphs
    torch.compiler.reset()


def test_one_compilation_serves_every_image_size(checkpoint, traced, caplog):
    settings = [
        "MODEL.ROI_HEADS.SCORE_THRESH",
        0,
        "INPUT.MIN_SIZE_TEST",
        128,
        "INPUT.MAX_SIZE_TEST",
        999,
        "DTYPE",
        "float32",
    ]
    with caplog.at_level("INFO"):
        compiled = Predictor(checkpoint, None, [*settings, "MODEL.COMPILE", True])
    assert "torch.compile takes backbone and rpn.head" in caplog.text
    plain = Predictor(checkpoint, None, settings)
    for size in ((64, 64), (64, 200), (150, 64)):
        images = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
        torch.testing.assert_close(
            compiled(images)[1].scores, plain(images)[1].scores, atol=1e-4, rtol=0
        )
    assert len(traced) == 2


def test_a_strategy_that_compiles_the_model_trains_compiled_parts(cfg, traced, monkeypatch):
    class Compiling(precision.Strategy):
        def prepare(self, model, optimizer=None):
            compiled = torch.compile(super().prepare(model, optimizer))
            self.serve(compiled)
            return compiled

    cfg = changed(cfg, {"INPUT.MIN_SIZE_TRAIN": 128, "SOLVER.MAX_ITER": 2})
    monkeypatch.setitem(registry._STRATEGIES, "compiling", Compiling)
    ours = logged_rows(train(cfg, {"DTYPE": "compiling"}))
    assert len(traced) == 2
    plain = logged_rows(train(cfg, {"DTYPE": "float32", "OUTPUT_DIR": "plain"}))
    assert ours[-1]["loss"] == pytest.approx(plain[-1]["loss"], rel=1e-3)


def test_a_scripted_model_cannot_be_compiled(checkpoint):
    with pytest.raises(DetlibError, match="MODEL.COMPILE cannot be used with DTYPE torchscript"):
        Predictor(checkpoint, None, ["MODEL.COMPILE", True], dtype="torchscript")
