"""Machines whose GPU torch cannot use."""

import os
import sys

import pytest
import torch

from detlib.errors import DetlibError
from detlib.utils import devices

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def install(listing, cuda):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!{sys.executable}\nprint({listing!r})")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(devices, "_first_card_listed", devices._first_card_listed.__wrapped__)
    return install


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("listing", "cuda", "message"),
    [
        ("NVIDIA A100, 535.104.05, 8.0", "13.0", r"535.104.05, which is too old.*\(cu126\) build"),
        ("Tesla T4, 470.82", "13.0", "Update the driver to 525 or later"),
        ("RTX 4090, 581.15, 8.9", None, "built without CUDA. Install the newest CUDA 13"),
        ("GTX 1080, 581.15, 6.1", None, r"built without CUDA. Install the CUDA 12.6"),
        ("RTX 5090, 570.86, 12.0", "13.0", "Update the driver to 580"),
        ("NVIDIA H100, 580.65, 9.0", "13.0", "torch cannot start CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_never_means_the_cpu(machine, name, listing, cuda, message):
    machine(listing, cuda)
    with pytest.raises(DetlibError, match=f"{message}.*set MODEL.DEVICE cpu"):
        devices.resolve_device(name)
    assert devices.resolve_device("cpu").type == "cpu"


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hiding_the_gpus_asks_for_the_cpu(machine, monkeypatch, hidden):
    machine("NVIDIA A100, 535.104.05, 8.0", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert devices.resolve_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((7, 0), CUDA_13, "Install the CUDA 12.6"),
        ((12, 0), ["sm_70", "sm_90a"], "Install the newest CUDA 13"),
        ((8, 9), CUDA_13, None),
        ((13, 0), CUDA_13, None),
    ],
)
def test_a_card_that_the_build_has_no_code_for(machine, monkeypatch, capability, built, advice):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
    if advice is None:
        assert devices.resolve_device("auto").type == "cuda"
    else:
        with pytest.raises(DetlibError, match=f"no code for the Some GPU.*{advice}"):
            devices.resolve_device("auto")
