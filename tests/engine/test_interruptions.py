"""Whatever stops a run, its work is kept."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from detlib import engine
from detlib.cli import main
from detlib.engine import detecting
from detlib.engine.step import TrainStep
from detlib.errors import DetlibError, Interrupted

from helpers import assert_identical, changed, logged_rows, run, saved, tiny_arguments, train

_SERVER = multiprocessing.get_context("forkserver")  # a restart need not import torch again
_SERVER.set_forkserver_preload(["detlib.engine", "torch._dynamo"])


def command(shapes, folder, values=None):
    arguments = tiny_arguments(shapes, Path(folder).absolute(), values)
    return ["train", "--skip-test", "--config-file", "demo_shapes.yaml", *arguments]


def _child(arguments, errors, largest_file):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.stdout, sys.stderr = open(os.devnull, "w"), open(errors, "w", buffering=1)  # noqa: SIM115
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.exit(main(arguments))


@pytest.fixture
def start(tmp_path):
    """Starts a command in a process group of its own, with its errors in `errors.txt`."""
    started = []

    def begin(arguments, largest_file=0):
        errors = tmp_path / "errors.txt"
        started.append(_SERVER.Process(target=_child, args=(arguments, errors, largest_file)))
        started[-1].start()
        return started[-1]

    yield begin
    for process in started:
        process.kill()


def status(process):
    process.join(120)
    return process.exitcode


def wait_for(process, folder, iteration):
    rows = Path(folder, "metrics.jsonl")
    while not (rows.is_file() and f'"iteration": {iteration},' in rows.read_text()):
        assert process.is_alive(), Path("errors.txt").read_text()
        time.sleep(0.002)


@pytest.mark.slow
def test_twenty_kills_end_in_the_weights_of_an_unbroken_run(shapes, start):
    values = {"SOLVER.MAX_ITER": 60, "SOLVER.LOG_PERIOD": 1, "SOLVER.CHECKPOINT_PERIOD": 2}
    values |= {"SOLVER.KEEP_CHECKPOINTS": 1, "SOLVER.TEST_PERIOD": 25, "DTYPE": "float16"}
    assert status(start(command(shapes, "whole", values))) == 0
    rng = random.Random(0)
    for iteration in sorted(rng.sample(range(1, 45), 20)):
        process = start(command(shapes, "killed", values))
        wait_for(process, "killed", iteration)
        time.sleep(rng.uniform(0, 0.06))
        process.kill()
        assert status(process) == -signal.SIGKILL
    assert status(start(command(shapes, "killed", values))) == 0
    for part in ("model", "optimizer", "precision"):
        killed, whole = (
            {k: v for k, v in saved(folder)[part].items() if not isinstance(v, str)}
            for folder in ("killed", "whole")
        )
        assert_identical(killed, whole)
    assert [r["loss"] for r in logged_rows("killed")] == [r["loss"] for r in logged_rows("whole")]
    assert not list(Path("killed").glob(".model*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_every_process_saves_and_exits(shapes, start, number):
    values = {"SOLVER.MAX_ITER": 9999, "DATALOADER.NUM_WORKERS": 2}
    process = start(command(shapes, "run", values))
    wait_for(process, "run", 4)
    os.killpg(process.pid, number)
    assert status(process) == 128 + number
    (path,) = Path("run").glob("*.pth")
    reached = saved("run", path.stem)["iteration"]
    assert Path("errors.txt").read_text() == f"{Interrupted(number, f'iteration {reached}')}\n"
    values["SOLVER.MAX_ITER"] = reached + 2
    assert [status(start(command(shapes, name, values))) for name in ("run", "whole")] == [0, 0]
    assert_identical(saved("run")["model"], saved("whole")["model"])


def test_a_signal_does_not_wait_for_validation(cfg, monkeypatch):
    def signalling(*arguments, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return loader(*arguments, **options)

    loader = detecting.inference_loader
    monkeypatch.setattr(detecting, "inference_loader", signalling)
    with pytest.raises(Interrupted, match="iteration 2"):
        train(cfg, {"SOLVER.TEST_PERIOD": 2})
    assert [path.name for path in Path(cfg.OUTPUT_DIR).glob("*.pth")] == ["model_0000002.pth"]


def test_a_folder_in_use_is_refused(shapes, start, capsys):
    arguments = command(shapes, "run", {"SOLVER.MAX_ITER": 9999})
    process = start(arguments)
    wait_for(process, "run", 2)
    assert run(*arguments) == 1
    assert "Another run is training in" in capsys.readouterr().err
    assert process.is_alive()


def test_a_failed_write_leaves_the_last_checkpoint_whole(shapes, start):
    assert run(*command(shapes, "run")) == 0
    good = Path("run/model_final.pth").read_bytes()
    arguments = command(shapes, "run", {"SOLVER.MAX_ITER": 6})
    assert status(start(arguments, largest_file=len(good) // 2)) == 1
    assert Path("errors.txt").read_text().endswith("model_final.pth: File too large.\n")
    assert [path.read_bytes() for path in Path("run").glob("*model*")] == [good]
    assert run(*arguments) == 0


@pytest.mark.parametrize(
    "fail", [lambda: torch.empty(2**50), lambda: bytearray(2**50)], ids=["torch", "python"]
)
def test_running_out_of_memory_saves_and_names_the_setting(shapes, monkeypatch, capsys, fail):
    step, calls = TrainStep.run, iter(range(3))
    monkeypatch.setattr(
        TrainStep, "run", lambda *given: fail() if next(calls) == 2 else step(*given)
    )
    assert run(*command(shapes, "run")) == 1
    assert "raise SOLVER.ACCUMULATE_STEPS" in capsys.readouterr().err
    assert saved("run", "model_0000002")["iteration"] == 2


def test_a_run_that_lost_its_pointer_resumes(cfg):
    folder = train(cfg)
    (folder / "last_checkpoint").unlink()
    assert "Resuming at iteration 4" in (train(cfg, {"SOLVER.MAX_ITER": 6}) / "log.txt").read_text()


@pytest.mark.parametrize("name", ["model_final.pth", "model_best.pth", "model_0002500.pth"])
def test_weights_in_the_output_folder_are_never_overwritten(cfg, checkpoint, name):
    shutil.copy(checkpoint, name)
    with pytest.raises(DetlibError, match=f"holds {name} from another run"):
        train(cfg, {"OUTPUT_DIR": ".", "MODEL.WEIGHT": name})
    assert Path(name).read_bytes() == checkpoint.read_bytes()


class AtStepTwo(engine.Hook):
    def __init__(self, action):
        self.action = action

    def after_step(self, run):
        if run.iteration == 2:
            self.action(run)


def test_a_dead_worker_costs_no_step(cfg):
    def kill_a_worker(run):
        (worker,) = [x for x in multiprocessing.active_children() if x not in others]
        worker.kill()

    others = multiprocessing.active_children()
    cfg = changed(cfg, {"DATALOADER.NUM_WORKERS": 1, "SOLVER.MAX_ITER": 50, "SOLVER.LOG_PERIOD": 1})
    with pytest.raises((RuntimeError, OSError)):
        engine.train(cfg, skip_test=True, hooks=[AtStepTwo(kill_a_worker)])
    reached = logged_rows(cfg.OUTPUT_DIR)[-1]["iteration"]
    assert saved(cfg.OUTPUT_DIR, f"model_{reached:07d}")["iteration"] == reached


def test_a_signal_that_torchrun_passes_on_is_not_a_second_one(cfg):
    twice = AtStepTwo(lambda run: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(Interrupted):
        engine.train(cfg, skip_test=True, hooks=[twice])
    assert saved(cfg.OUTPUT_DIR, "model_0000002")["iteration"] == 2


def test_one_infinite_forward_pass_leaves_no_trace_in_a_batch_norm(cfg):
    def spoil_the_next_pass(run):
        def once(module, inputs, output):
            hook.remove()
            return output * float("inf")

        hook = run.model.backbone.body.layer2.register_forward_hook(once)

    cfg = changed(cfg, {"MODEL.BACKBONE.NORM": "batch"})
    engine.train(cfg, skip_test=True, hooks=[AtStepTwo(spoil_the_next_pass)])
    contents = saved(cfg.OUTPUT_DIR)
    assert contents["precision"]["skipped_steps"] == 1
    assert contents["model"]["backbone.body.layer3.0.bn1.num_batches_tracked"] == 3


def test_zero_bytes_in_the_metrics_do_not_stop_a_resume(cfg):
    with (train(cfg, {"SOLVER.MAX_ITER": 2}) / "metrics.jsonl").open("ab") as file:
        file.write(bytes(100))
    assert [row["iteration"] for row in logged_rows(train(cfg))] == [2, 4]
