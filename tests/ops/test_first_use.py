"""A card's first use: a kernel that fails there gives way to its reference."""

import re

import pytest
import torch

from detlib import ops
from detlib.ops import convolution, dispatch, first_use

from helpers import DEVICE, ROOT, assert_identical, needs_gpu
from simulated_graphs import stand_in_for_kernels

launch = pytest.importorskip("detlib.ops.kernels.launch")
CARD = torch.device("cuda:0")


def test_the_real_kernels_pass():
    assert first_use.failing_kernels(DEVICE) == {}


def test_every_op_with_a_kernel_has_a_probe():
    sources = "".join(file.read_text() for file in (ROOT / "detlib" / "ops").glob("*.py"))
    named = set(re.findall(r'use_kernel\(\w+, "(\w+)"', sources)) - {"tuned"}
    assert named == first_use.PROBES.keys()


@pytest.fixture
def card(monkeypatch):
    """A GPU that has not been used yet, and whose kernels are checked on the CPU."""
    check = first_use.failing_kernels
    stand_in_for_kernels(monkeypatch)
    monkeypatch.delitem(first_use.PROBES, "focal_loss")
    monkeypatch.setattr(dispatch, "_failed", {})
    monkeypatch.setattr(launch, "try_launch", lambda device: None)
    monkeypatch.setattr(first_use, "failing_kernels", lambda device: check(torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")


def fail(*arguments):
    raise RuntimeError("no compiler\nand much more")


def leave_nan(gradients, *rest):
    gradients[0].fill_(float("nan"))


@pytest.mark.parametrize(
    ("target", "fault", "op", "words"),
    [
        ("fold.run", fail, "fold_norm", "raises RuntimeError (no compiler). Its slower"),
        ("pointwise.max_pool", lambda out, *_: out.fill_(2), "max_pool", "gives wrong results"),
        ("roi_align.backward", leave_nan, "roi_align", "runs instead, without CUDA graphs."),
    ],
)
def test_only_the_failing_kernel_gives_way_with_one_line(
    card, monkeypatch, caplog, target, fault, op, words
):
    monkeypatch.setattr(f"detlib.ops.kernels.{target}", fault)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert [name for name in first_use.PROBES if not ops.kernels_run_on(CARD, name)] == [op]
    assert ops.never_wait_on(CARD) == (op != "roi_align")
    (message,) = caplog.messages
    assert f"On Some GPU, the kernel of {op}" in message
    assert words in message


@pytest.mark.parametrize(
    ("capability", "cause"), [((7, 0), "capability 8.0"), ((9, 0), "no compiler")]
)
def test_without_triton_the_log_says_so(card, monkeypatch, caplog, capability, cause):
    monkeypatch.setattr(launch, "try_launch", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert not ops.kernels_run_on(CARD)
    assert not ops.never_wait_on(CARD)
    (message,) = caplog.messages
    assert cause in message
    assert "reference ops run instead" in message


def test_a_convolution_that_cudnn_cannot_fuse_runs_unfused(monkeypatch, caplog):
    calls = []

    def no_engine(x, *rest):
        calls.append(x.size(1))
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    monkeypatch.setattr(torch, "cudnn_convolution_relu", no_engine)
    monkeypatch.setattr(convolution, "_without_engine", set())
    for channels in (3, 8, 8, 16):
        x, weight = torch.ones(1, channels, 2, 2), torch.ones(8, channels, 1, 1)
        output = convolution._cudnn(x, weight, -torch.arange(8.0), None, 1, 0, 1, 1)
        assert_identical(output[0, :, 0, 0], (channels - torch.arange(8.0)).relu())
    assert calls == [8, 16]  # A stem never asks, and no kind of layer asks twice.
    assert len(caplog.messages) == 1


@needs_gpu
def test_the_probes_run_on_poisoned_memory():
    with first_use._on_poisoned_memory(DEVICE):
        assert torch.empty(30_000, device=DEVICE).isnan().all()
