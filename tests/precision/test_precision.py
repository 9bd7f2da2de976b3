"""The registry, the contract over all of it, and each strategy on the detector."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from detlib import engine, precision
from detlib.cli import main
from detlib.data import make_data_loader
from detlib.errors import DetlibError
from detlib.inference import Predictor
from detlib.modeling import build_detection_model
from detlib.precision import apex_backend, contract, registry
from detlib.solver import make_optimizer

from helpers import (
    DEVICE,
    ROOT,
    assert_identical,
    changed,
    logged_rows,
    read_json,
    saved,
)
from parity_cases import Case

NAMES = precision.names(training=True)
OBSERVED = dict.fromkeys(NAMES, "float16") | {"bfloat16": "bfloat16"}
OBSERVED |= dict.fromkeys(["float32", "float32_ieee", "torchscript"], "float32")


@pytest.mark.parametrize("check", contract.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("name", NAMES)
def test_contract(name, check):
    check(name, DEVICE)


@pytest.fixture
def own_registry(monkeypatch):
    fresh = type(registry._STRATEGIES)("DTYPE")
    fresh.update(registry._STRATEGIES)
    monkeypatch.setattr(registry, "_STRATEGIES", fresh)


def test_the_contract_catches_a_broken_strategy(own_registry):
    @precision.register("careless")
    class Careless(precision.Strategy):
        dtype = torch.float16

        def update(self, max_norm):
            self.optimizer.step()
            return torch.tensor(False)

    for check in contract.CHECKS[:6]:
        with pytest.raises(AssertionError):
            check("careless", "cpu")
    with pytest.raises(DetlibError, match="already registered"):
        precision.register("careless")(Careless)


def test_a_strategy_from_another_package(own_registry, tmp_path, monkeypatch, cfg):
    (tmp_path / "their_code.py").write_text(
        "from detlib.precision import Strategy\nclass Theirs(Strategy):\n    tf32 = False\n"
    )
    info = tmp_path / "theirs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[detlib.precision]\ntheirs = their_code:Theirs\n")
    monkeypatch.syspath_prepend(tmp_path)
    engine.train(changed(cfg, {"DTYPE": "theirs"}), skip_test=True)
    assert type(Predictor(Path(cfg.OUTPUT_DIR) / "model_final.pth").strategy).__name__ == "Theirs"


@pytest.mark.parametrize(
    ("capability", "card", "expected"),
    [
        ((9, 0), "NVIDIA H100", "bfloat16"),
        ((7, 5), "Tesla T4", "float16"),
        ((7, 5), "NVIDIA GeForce GTX 1660", "float32"),
        ((6, 1), "Tesla P40", "float32"),
    ],
)
def test_what_auto_means(monkeypatch, capability, card, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    assert precision.default_name(torch.device("cuda")) == expected
    for has_it, name in ((True, "bfloat16"), (False, "float32")):
        monkeypatch.setattr(registry, "cpu_has_bfloat16", lambda has_it=has_it: has_it)
        assert precision.build("auto", "cpu").name == name
    if capability < (8, 0):
        with pytest.raises(DetlibError, match=f"{card} is older"):
            registry._STRATEGIES["bfloat16"](torch.device("cuda"))


def test_the_trainer_and_the_model_never_ask_which_strategy_runs():
    pattern = re.compile(rf"""["']({"|".join(NAMES)})["']|torch\.(b?float16|half)|\.half\(""")
    for package in ("modeling", "ops", "engine", "graphs", "inference", "solver", "checkpoint"):
        for file in (ROOT / "detlib" / package).rglob("*.py"):
            if file.name != "first_use.py":  # It tries the kernels in each dtype.
                assert not pattern.search(file.read_text()), file


@pytest.mark.parametrize("name", NAMES)
def test_a_run_resumes_exactly_and_tests_and_predicts_in_its_own_mode(cfg, shapes, name):
    values = {
        "DTYPE": name,
        "SOLVER.MAX_ITER": 20,
        "SOLVER.CHECKPOINT_PERIOD": 10,
        "SOLVER.LOG_PERIOD": 5,
    }
    engine.train(changed(cfg, values), skip_test=True)
    whole = saved(cfg.OUTPUT_DIR)
    assert {tensor.dtype for tensor in whole["model"].values()} == {torch.float32}
    assert whole["precision"]["strategy"] == name
    assert ("loss_scale" in whole["precision"]) == (OBSERVED[name] == "float16")
    rows = logged_rows(cfg.OUTPUT_DIR)
    assert rows[-1]["loss"] < 0.85 * rows[0]["loss"]

    Path("second").mkdir()
    shutil.copy(Path(cfg.OUTPUT_DIR) / "model_0000010.pth", "second")
    Path("second/last_checkpoint").write_text("model_0000010.pth")
    engine.train(changed(cfg, values | {"DTYPE": "auto", "OUTPUT_DIR": "second"}), skip_test=True)
    assert_identical(saved("second")["model"], whole["model"])
    assert saved("second")["precision"] == whole["precision"]

    expected = {"strategy": name, "observed": OBSERVED[name]}
    assert engine.test("second/model_final.pth")["train"]["precision"] == expected
    predictor = Predictor("second/model_final.pth")
    assert predictor.precision == expected
    assert predictor(shapes.with_suffix("") / "0001.png").boxes.dtype == torch.float32


def test_a_run_passes_through_every_strategy(cfg, caplog):
    caplog.set_level("INFO")
    for number, name in enumerate([*NAMES, NAMES[0]], 1):
        engine.train(
            changed(cfg, {"DTYPE": name, "SOLVER.MAX_ITER": number, "SOLVER.BASE_LR": 0}),
            skip_test=True,
        )
        if number == 1:
            first = saved(cfg.OUTPUT_DIR)["model"]
    log = Path(cfg.OUTPUT_DIR, "log.txt").read_text()
    assert f"DTYPE: '{NAMES[-1]}' -> 'float32'" in log
    assert f"DTYPE float32 overrides the checkpoint's {NAMES[-1]}" in caplog.text
    torch.testing.assert_close(saved(cfg.OUTPUT_DIR)["model"], first, rtol=3e-7, atol=1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_parity_ap_is_within_two_points_of_float32(reference, name):
    case = Case(reference)
    arguments = ["test", "--config-file", case.config_file, "--ckpt", case.weights, "DTYPE", name]
    assert main(map(str, [*arguments, "DATASETS.TEST", case.data, "MODEL.DEVICE", DEVICE])) == 0
    metrics = read_json("inference/instances_val/metrics.json")
    assert metrics["precision"] == {"strategy": name, "observed": OBSERVED[name]}
    for task, expected in case.expected["coco_ap"].items():
        assert metrics[task]["AP"] == pytest.approx(expected["AP"], abs=0.02)


@pytest.mark.parametrize("name", NAMES)
def test_a_hand_written_loop_over_the_detector(cfg, name):
    strategy, model = precision.build(name, "cpu"), build_detection_model(cfg)
    model = strategy.prepare(model, make_optimizer(cfg, model))
    images, targets, _ = next(iter(make_data_loader(cfg)))
    with strategy.autocast():
        losses = model(images, targets)
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    strategy.backward(sum(losses.values()))
    assert all(parameter.grad.any() for parameter in model.rpn.parameters())
    with torch.no_grad(), strategy.autocast():
        assert len(model.eval()(images)) == 2


@pytest.mark.parametrize("name", ["torchscript", "torchscript_half"])
def test_really_scripted_with_no_optimising_for_new_sizes(cfg, name):
    """The profiling executor is what stalls, and it never runs."""
    strategy = precision.build(name, "cpu")
    model = strategy.prepare(build_detection_model(cfg).eval())
    assert isinstance(model, torch.jit.ScriptModule)
    for method in (
        model.forward,
        model.sample,
        model.box_losses,
        model.instance_losses,
        model.detect,
    ):
        assert "PythonOp" not in str(method.inlined_graph)
    for side in (40, 70, 100):
        with torch.no_grad(), strategy.autocast():
            model([torch.rand(3, side, 50)])
        graph = str(torch.jit.last_executed_optimized_graph())
        assert "GeneralizedRCNN" in graph
        assert not re.search("prim::profile|TensorExpr|prim::TypeCheck", graph)


def test_half_keeps_no_float32_copy_of_the_weights():
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)
    strategy = precision.build("half", "cpu")
    strategy.prepare(model, optimizer)
    strategy.backward(model(torch.ones(64).half()).mean())
    strategy.step()
    held = [value for value in vars(strategy).values() if isinstance(value, torch.Tensor)]
    assert {tensor.dtype for tensor in [*held, *model.parameters()]} == {torch.float16}
    assert all(p.untyped_storage().nbytes() == 4 for p in optimizer.param_groups[0]["params"])
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("name", NAMES)
def test_any_optimizer_zero_grad_and_late_loading_all_work(name):
    model, strategy = torch.nn.Linear(4, 1), precision.build(name, "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    prepared = strategy.prepare(model, optimizer)
    model.load_state_dict({"weight": torch.ones(1, 4), "bias": torch.zeros(1)})
    optimizer.zero_grad()
    with strategy.autocast():
        strategy.backward(prepared(strategy.cast(torch.ones(1, 4))).float().sum() / 100)
    strategy.step()
    torch.testing.assert_close(strategy.model_state()["weight"], torch.full((1, 4), 0.99))


@pytest.mark.parametrize("package", [None, "", "raise RuntimeError('built for another torch')"])
@pytest.mark.parametrize("name", ["apex_O1", "apex_O2"])
def test_without_apex_amp_the_recipe_runs_on_torch(name, package, tmp_path, monkeypatch, cfg):
    """Apex is absent, has no amp, or is broken."""
    for module in [module for module in sys.modules if module.split(".")[0] == "apex"]:
        monkeypatch.delitem(sys.modules, module)
    if package is None:
        monkeypatch.setitem(sys.modules, "apex", None)
    else:
        (tmp_path / "apex").mkdir()
        (tmp_path / "apex" / "__init__.py").write_text(package)
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()
    assert not apex_backend.is_available(torch.device("cuda"))
    sys.modules.pop("apex", None)
    engine.train(changed(cfg, {"DTYPE": name}), skip_test=True)
    assert saved(cfg.OUTPUT_DIR)["precision"]["backend"] == "torch"
    assert (
        "(backend torch) on the CPU: observed float16"
        in Path(cfg.OUTPUT_DIR, "log.txt").read_text()
    )
