"""Several processes under torchrun, on this machine's loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from detlib import distributed, engine
from detlib.engine import reducer

from helpers import (
    DEVICE,
    ROOT,
    changed,
    edited,
    logged_rows,
    needs_gpu,
    read_json,
    saved,
    tiny_arguments,
    tiny_config,
)
from steps import TOLERANCE, make_step, two_shapes


def torchrun(script, *arguments, ranks=2, launcher="run"):
    script = script if isinstance(script, Path) else ROOT / "tools" / f"{script}.py"
    command = [sys.executable, "-m", f"torch.distributed.{launcher}", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(ROOT),
    }
    return subprocess.run(
        [*command, script, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
        timeout=300,
    )


def train(data, values, **options):
    return torchrun(
        "train_net",
        "--config-file",
        "demo_shapes.yaml",
        *tiny_arguments(data, "two", values),
        **options,
    )


@pytest.mark.parametrize(
    ("dtype", "launcher"),
    [("float32", "run"), pytest.param("half", "launch", marks=pytest.mark.slow)],
)
def test_two_ranks_equal_one_process_accumulating(shapes, tmp_path, dtype, launcher):
    """Most images have no objects, so in many steps one rank has no positive sample."""
    data = edited(shapes, tmp_path, lambda d: d.update(annotations=d["annotations"][:12]))
    values = {
        "DTYPE": dtype,
        "SOLVER.MAX_ITER": 8,
        "INPUT.MIN_SIZE_TRAIN": (48, 80),
        "SOLVER.TEST_PERIOD": 4,
    }
    result = train(data, values, launcher=launcher)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("iter: 8 ") == 1
    scores = engine.train(tiny_config(data, "one", values | {"SOLVER.ACCUMULATE_STEPS": 2}))
    torch.testing.assert_close(saved("two")["model"], saved("one")["model"], rtol=0, atol=1e-6)
    assert saved("two")["precision"] == saved("one")["precision"]
    losses = [[row["loss"] for row in logged_rows(folder)] for folder in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    ours = read_json("two/inference/edited/metrics.json")
    assert ours["bbox"] == pytest.approx(scores["edited"]["bbox"], abs=1e-3)


@pytest.mark.parametrize("images", [pytest.param(1, marks=pytest.mark.slow), 11])
def test_each_image_is_scored_once(shapes, checkpoint, tmp_path, images):
    def edit(data):
        data["images"] = data["images"][:images]
        data["annotations"] = [row for row in data["annotations"] if row["image_id"] <= images]

    overrides = ["DATASETS.TEST", edited(shapes, tmp_path, edit), "TEST.IMS_PER_BATCH", "1"]
    result = torchrun("test_net", "--ckpt", checkpoint, *overrides, "OUTPUT_DIR", "two")
    assert result.returncode == 0, result.stderr
    scores = engine.test(checkpoint, overrides=[*overrides, "OUTPUT_DIR", "one"])
    assert read_json("two/inference/edited/metrics.json") == scores["edited"]
    ids = [
        [row["image_id"] for row in read_json(f"{f}/inference/edited/segm.json")]
        for f in ("one", "two")
    ]
    assert ids[0] == ids[1]
    assert len(set(ids[0])) == images


def test_one_failing_rank_stops_all_with_progress_saved(shapes, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    image = data / "train" / "0002.png"
    image.write_bytes(image.read_bytes()[:2000])
    result = train(data / "train.json", {"SOLVER.MAX_ITER": 50})
    assert result.returncode != 0
    assert "0002.png cannot be read" in result.stderr
    assert len(list(Path("two").glob("model_0*.pth"))) == 1


def test_results_are_on_disk_before_scoring_which_may_outlast_the_collectives_timeout(
    shapes, tmp_path
):
    (tmp_path / "slow.py").write_text(f"""
import datetime, os, time
import torch.distributed as dist
from detlib import distributed, engine
from detlib.evaluation import scoring

def slow_scores(*arguments, real=scoring.coco_scores):
    assert os.path.exists("two/model_final.pth") and os.path.exists("two/inference/train/segm.json")
    time.sleep(3)
    return real(*arguments)

scoring.coco_scores = slow_scores
dist.init_process_group("gloo")
distributed.synchronize()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
scores = engine.train(engine.load_config("demo_shapes.yaml", {tiny_arguments(shapes, "two")}))
assert "segm" in scores["train"]
dist.destroy_process_group()
""")
    result = torchrun(tmp_path / "slow.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
def test_no_thread_of_a_job_outlives_it(tmp_path):
    """One that is still at work when Python exits aborts the process, now and then."""
    (tmp_path / "threads.py").write_text("""
import contextlib, pathlib, time, torch
from detlib import distributed
from detlib.errors import Interrupted

def threads():
    names = []
    for task in pathlib.Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just gone.
            names.append((task / "comm").read_text())
    return [name for name in names if "gloo" in name]

for is_interrupted in (False, True):
    with contextlib.suppress(Interrupted), distributed.launched(torch.device("cpu")):
        torch.optim.SGD([torch.zeros(1)])
        assert distributed.all_gather("word") == ["word"]
        assert threads()
        if is_interrupted:
            raise Interrupted(15, "iteration 1")
    deadline = time.monotonic() + 20  # A thread that has been joined is listed a little longer.
    while threads():
        assert time.monotonic() < deadline, threads()
        time.sleep(0.01)
""")
    result = torchrun(tmp_path / "threads.py", ranks=1)
    assert result.returncode == 0, result.stderr


def test_training_goes_on_after_a_validation_that_finds_nothing(cfg):
    scores = engine.train(
        changed(cfg, {"SOLVER.TEST_PERIOD": 2, "MODEL.ROI_HEADS.SCORE_THRESH": 1})
    )
    assert scores["train"]["segm"]["AP"] == 0
    assert read_json(Path(cfg.OUTPUT_DIR, "inference/train/bbox.json")) == []


@pytest.mark.slow
def test_the_benchmark_reports_scaling(shapes):
    options = ["--mode", "train", "--dtypes", "float32", "--warm-steps", 0, "--json", "b.json"]
    result = torchrun(
        "benchmark", "--config-file", "demo_shapes.yaml", *options, *tiny_arguments(shapes, ".")
    )
    assert result.returncode == 0, result.stderr
    (row,) = read_json("b.json")["rows"]
    scaling = row["scaling"]
    total = scaling["alone_ms"] + scaling["sharing_ms"] + scaling["reduction_ms"]
    assert scaling["efficiency"] == pytest.approx(row["step_ms"] / total)
    assert result.stdout.count("on 2 processes") == 1
    assert "gradient reduction" in row["stages"]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("passes", [1, 2])
def test_with_graphs_each_bucket_is_reduced_once_a_step_after_it_fills(
    cfg, graphs, one_rank, monkeypatch, passes
):
    """The stand-in for a second rank doubles each bucket, so an early or repeated one shows."""
    monkeypatch.setattr(reducer, "_BUCKET_BYTES", 8000)
    cfg = changed(cfg, {"DATALOADER.ASPECT_RATIO_GROUPING": False, "SOLVER.BASE_LR": 0.002})
    batches, calls, all_reduce = two_shapes(cfg), [], dist.all_reduce

    def with_a_twin(tensor, **options):
        calls.append(tensor.numel())
        return all_reduce(tensor.mul_(2), **options)

    def run():
        step, _ = make_step(cfg, passes=passes)
        for batch in batches:
            step.run([batch] * passes)
        assert step.gradients.replays > 0
        return step.model.state_dict()

    with monkeypatch.context() as patch:
        patch.setattr(distributed, "is_active", lambda: False)
        alone = run()
    monkeypatch.setattr(dist, "all_reduce", with_a_twin)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    torch.testing.assert_close(run(), alone, **TOLERANCE)
    buckets = calls[: len(calls) // len(batches)]
    assert len(buckets) > 3
    assert calls == buckets * len(batches)


def test_reduction_starts_during_backward(cfg, one_rank, monkeypatch):
    monkeypatch.setattr(reducer, "_BUCKET_BYTES", 8000)
    step, _ = make_step(cfg)
    started = []
    step.model.backbone.body.stem.conv1.weight.register_hook(
        lambda _: started.append(len(step.reducer._work))
    )
    step.run(two_shapes(cfg)[:1])
    assert started[0] >= len(step.reducer._buckets) - 1 > 2


@needs_gpu
def test_nccl_with_graphs_through_the_script(shapes):
    ranks = min(2, torch.cuda.device_count())
    result = train(shapes, {"MODEL.DEVICE": "cuda", "SOLVER.MAX_ITER": 40}, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert "without CUDA graphs" not in result.stdout
    rows = logged_rows("two")
    assert rows[-1]["loss"] < rows[0]["loss"]


def test_batch_norms_use_the_images_of_all_ranks_and_any_rank_can_stop_the_run(shapes, tmp_path):
    values = {"MODEL.BACKBONE.NORM": "batch", "DTYPE": "torchscript"}
    (tmp_path / "norms.py").write_text(f"""
import torch
from detlib import distributed, engine
from detlib.modeling.norms import BatchNorm2d

class Check(engine.Hook):
    def after_step(self, run):
        means = distributed.all_gather(run.model.backbone.body.layer2[0].bn1.running_mean)
        assert means[0].any() and means[0].equal(means[1])
        if run.iteration == 3 and not run.is_main:
            run.stop()

with distributed.launched(torch.device("cpu")):
    engine.train(engine.load_config("demo_shapes.yaml", {tiny_arguments(shapes, "two", values)}),
                 skip_test=True, hooks=[Check()])
    torch.manual_seed(0)
    whole, weights = (torch.randn(3, 4, 5, 5).add(9).requires_grad_() for _ in range(2))
    rows = slice(0, 1) if distributed.is_main_process() else slice(1, 3)
    ours, theirs = BatchNorm2d(4), torch.nn.BatchNorm2d(4)
    ours.synchronised = True
    actual = torch.autograd.grad((ours(whole[rows]) * weights[rows]).sum(), whole)[0][rows]
    expected = torch.autograd.grad((theirs(whole) * weights).sum(), whole)[0][rows]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
""")
    result = torchrun(tmp_path / "norms.py")
    assert result.returncode == 0, result.stderr
    assert saved("two")["iteration"] == 3
