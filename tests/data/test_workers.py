"""The loader's processes, under each start method."""

import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

from detlib.data import workers
from detlib.pretrained.weights_file import read_weights_file

from helpers import ROOT, assert_identical, changed, tiny_arguments, training_batches
from user_catalog import CATALOG

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_batches_take_no_room_in_dev_shm(cfg):
    batches = training_batches(changed(cfg, {"DATALOADER.NUM_WORKERS": 2}), 3)
    assert_identical(batches, training_batches(cfg, 3))
    pixels = batches[0][0].pixels
    assert pixels.is_contiguous(memory_format=torch.channels_last)
    mappings = Path("/proc/self/maps").read_text()
    assert mappings.count("memfd:detlib batch") == 3
    assert "/dev/shm/torch" not in mappings


@linux_only
def test_any_tensor_survives_the_journey():
    grid = torch.arange(24.0).view(2, 3, 4)
    tensors = [grid[:, 1], grid.permute(2, 0, 1).bfloat16(), grid > 5, grid[0, 0, 1], grid[:0]]
    tensors.append(grid[0, 0].expand(3, 4))
    assert_identical(pickle.loads(ForkingPickler.dumps(workers._Parcel(tensors))), tensors)


@linux_only
def test_a_loaded_checkpoint_leaves_its_file_free(checkpoint):
    """Windows can neither replace nor delete a file that is mapped."""
    weights = read_weights_file(checkpoint)
    assert weights.tensors
    assert str(checkpoint) not in Path("/proc/self/maps").read_text()


PROGRAM = """
import multiprocessing, sys
from detlib import engine
from detlib.data import make_data_loader

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    batches = iter(make_data_loader(engine.load_config("demo_shapes.yaml", sys.argv[2:])))
    print(next(batches)[1][0].get_field("labels").tolist())
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_catalogs_own_class_loads_and_a_live_loader_lets_the_program_end(method):
    Path("catalog.py").write_text(CATALOG)
    Path("program.py").write_text(PROGRAM)
    values = {"PATHS_CATALOG": "catalog.py", "DATALOADER.NUM_WORKERS": 1, "SOLVER.MAX_ITER": 99}
    command = [sys.executable, "program.py", method, *tiny_arguments("squares", "run", values)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (result.returncode, result.stdout) == (0, "[1]\n"), result.stderr
