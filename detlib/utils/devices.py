"""Choosing a device, and moving data to and from it."""

import csv
import functools
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable
from typing import Any

import torch

from detlib.errors import DetlibError
from detlib.utils.tensors import map_tensors

_OR_THE_CPU = "To use the CPU instead, set MODEL.DEVICE cpu."
_CUDA_13_DRIVER = 580
_CUDA_12_DRIVER = 525


def resolve_device(name: str | torch.device) -> torch.device:
    """The device that `MODEL.DEVICE` means. "auto" is the CPU only on a machine with no GPU."""
    if name == "auto":
        name = "cuda" if _cuda_starts() or _installed_card() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise DetlibError(f"MODEL.DEVICE must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda":
        _check_gpu(device)
    return device


def _cuda_starts() -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The error that follows says more than torch's warning.
        return torch.cuda.is_available()


def _check_gpu(device: torch.device) -> None:
    if not torch.cuda.is_initialized() and not _cuda_starts():
        if card := _installed_card():
            raise DetlibError(f"{_why_cuda_fails(*card)} {_OR_THE_CPU}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise DetlibError(
            f"MODEL.DEVICE is {device}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Set MODEL.DEVICE auto to use what there is."
        )
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.cuda and not _build_has_code_for(major, minor):
        name = torch.cuda.get_device_name(device)
        raise DetlibError(
            f"torch {torch.__version__} has no code for the {name}, of compute capability "
            f"{major}.{minor}. {_build_for((major, minor), _CUDA_13_DRIVER)} {_OR_THE_CPU}"
        )


def _build_has_code_for(major: int, minor: int) -> bool:
    """Machine code (sm_80) runs on later cards of its generation, and PTX on any later card."""
    for architecture in torch.cuda.get_arch_list():
        kind, _, number = architecture.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False


def _installed_card() -> tuple[str, str, str] | None:
    """The name, driver and compute capability of an NVIDIA card that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return _first_card_listed()


@functools.cache
def _first_card_listed() -> tuple[str, str, str] | None:
    """The driver's own tool sees a card even where torch cannot."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    # Drivers before 510 do not know the last field, and refuse the whole query.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        query = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
        result = subprocess.run(query, capture_output=True, text=True, timeout=60)
        rows = list(csv.reader(result.stdout.splitlines(), skipinitialspace=True))
        if result.returncode == 0 and rows and len(rows[0]) >= 2:
            name, driver, capability = [*rows[0], ""][:3]
            return name, driver, capability
    return None


def _why_cuda_fails(name: str, driver: str, capability: str) -> str:
    found = f"This machine has a {name} with driver {driver}"
    major, _, minor = capability.partition(".")
    known = (int(major), int(minor)) if major.isdecimal() else (0, 0)
    driver_series = int(driver.partition(".")[0])
    advice = _build_for(known, driver_series)
    if torch.version.cuda is None:
        return f"{found}, but torch {torch.__version__} was built without CUDA. {advice}"
    needed = _CUDA_12_DRIVER if torch.version.cuda.startswith("12.") else _CUDA_13_DRIVER
    if driver_series < needed:
        return f"{found}, which is too old for torch's CUDA {torch.version.cuda}. {advice}"
    return (
        f"{found}, but torch cannot start CUDA. Check CUDA_VISIBLE_DEVICES, and what "
        '`python -c "import torch; torch.cuda.init()"` reports.'
    )


def _build_for(capability: tuple[int, int], driver: int) -> str:
    """The CUDA 13 builds need capability 7.5. The CUDA 12.6 builds cover 5.0 to 9.0."""
    where = "build of torch and torchvision, as pytorch.org/get-started describes"
    if driver >= _CUDA_13_DRIVER and capability >= (7, 5):
        return f"Install the newest CUDA 13 {where}."
    if capability >= (10, 0):
        return f"Update the driver to {_CUDA_13_DRIVER} or later, and install a CUDA 13 {where}."
    if driver < _CUDA_12_DRIVER:
        return (
            f"Update the driver to {_CUDA_12_DRIVER} or later, and install the CUDA 12.6 "
            f"(cu126) {where}."
        )
    return f"Install the CUDA 12.6 (cu126) {where}."


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def gpu_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """The device's one stream for `purpose`.

    torch hands out 32 streams in rotation. If each loader took a new one, sooner or later a
    batch would be copied on the stream that another thread is capturing.
    """
    return _stream(gpu_index(device), purpose)


@functools.cache
def _stream(index: int, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def fetch_later(value: Any, device: torch.device) -> Callable[[], Any]:
    """Start copying tensors to the host. The function returned waits for that copy alone."""
    if device.type != "cuda":
        return lambda: value
    copied = map_tensors(lambda x: x.to("cpu", non_blocking=True), value)
    done = torch.cuda.current_stream(device).record_event()

    def wait() -> Any:
        done.synchronize()
        return copied

    return wait


def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies in bfloat16 itself. Others emulate it, and slowly."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def onednn_dtypes() -> tuple[torch.dtype, ...]:
    """Those in which oneDNN fuses convolutions here; none on a processor that is not x86."""
    if not torch.backends.mkldnn.is_available():
        return ()
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return ()
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (torch.float32, torch.bfloat16) if has_bfloat16 else (torch.float32,)
