"""Loading the kinds of file that weights come in. Nothing in one can run code."""

import hashlib
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from detlib.errors import DetlibError
from detlib.pretrained.caffe2 import load_caffe2
from detlib.pretrained.early_torch import load_early_torch


def load_contents(path: Path) -> tuple[Any, str]:
    """What the file holds, and its identity.

    Nothing is mapped into memory, because Windows could then not replace or delete the file.
    """
    with path.open("rb") as file:
        try:
            identity = _identity(file, verify=True)
            file.seek(0)
            if path.suffix.lower() == ".safetensors":
                return safetensors.torch.load(file.read()), identity
            if path.suffix.lower() == ".pkl":
                return load_caffe2(file), identity
            if not _is_zip(file):
                return load_early_torch(file), identity
            return torch.load(file, "cpu", weights_only=True, mmap=False), identity
        except Exception as error:  # A damaged file fails in any number of ways.
            if isinstance(error, pickle.UnpicklingError) and "global" in str(error).lower():
                raise DetlibError(
                    f"{path} holds Python objects, and loading those could run code. Save it "
                    "again with only tensors and plain values."
                ) from error
            detail = f" ({error})" if isinstance(error, zipfile.BadZipFile) else ""
            raise DetlibError(f"{path} is damaged, or is not a weights file{detail}.") from error


def identity_of(path: Path) -> str:
    with path.open("rb") as file:
        return _identity(file, verify=False)


def _is_zip(file: IO[bytes]) -> bool:
    start = file.read(4)
    file.seek(0)
    return start == b"PK\x03\x04"


def _identity(file: IO[bytes], verify: bool) -> str:
    """torch writes a checksum for each tensor into its zip file, and never reads one."""
    digest = hashlib.sha256()
    if _is_zip(file):
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(member.CRC for member in members):  # Writing them can be turned off.
                if verify and (name := archive.testzip()):
                    raise zipfile.BadZipFile(f"the checksum of {name} is wrong")
                tensors = [(x.CRC, x.file_size) for x in members if "/data/" in x.filename]
                digest.update(repr(tensors).encode())
                return digest.hexdigest()[:16]
    file.seek(0)
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()[:16]
