import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

from detlib import engine
from detlib.demo.shapes import write_shapes

from helpers import tiny_config
from simulated_graphs import graphs_on_this_machine


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m gpu` selects the tests that do something else where there is a GPU."""
    for item in items:
        uses_device = "DEVICE" in item.function.__code__.co_names or "graphs" in item.fixturenames
        skips = any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers())
        if uses_device or skips or item.path.name == "test_kernels.py":
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DETLIB_DATASETS", raising=False)


@pytest.fixture(scope="session")
def reference():
    folder = os.environ.get("DETLIB_REFERENCE_DATA")
    if not folder:
        pytest.skip("DETLIB_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A COCO file of twelve generated images."""
    return write_shapes(tmp_path_factory.mktemp("shapes"), "train", 12, seed=0)


@pytest.fixture
def cfg(shapes, tmp_path):
    return tiny_config(shapes, tmp_path / "run")


@pytest.fixture(scope="session")
def checkpoint(shapes, tmp_path_factory):
    """A briefly trained model, which tests must not change."""
    folder = tmp_path_factory.mktemp("trained")
    engine.train(tiny_config(shapes, folder, {"SOLVER.MAX_ITER": 30}), skip_test=True)
    return folder / "model_final.pth"


@pytest.fixture
def graphs(monkeypatch):
    with graphs_on_this_machine(monkeypatch):
        yield
