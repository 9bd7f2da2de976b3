"""The hardware and libraries that a measurement depends on."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from detlib import __version__, ops


def describe_environment(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {"device": _processor(), "cpu_threads": torch.get_num_threads()}
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        facts |= {
            "device": torch.cuda.get_device_name(device),
            "processor": _processor(),
            "capability": "{}.{}".format(*capability),
            "float32_uses_tf32": capability >= (8, 0),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
    facts |= {"kernels": ops.kernels_run_on(device), "python": platform.python_version()}
    facts["detlib"] = __version__
    for package in ("torch", "torchvision", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
