"""Turning a `MODEL.WEIGHT` value into a local file."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path
from urllib.parse import urlparse

import torch

from detlib.errors import DetlibError

logger = logging.getLogger(__name__)


def locate_weights(source: str) -> Path:
    """The file that `source` names, downloaded into a cache first if need be."""
    if source.startswith("hf://"):
        return _from_hub(source)
    if source.startswith(("http://", "https://")):
        return _from_url(source)
    if source.startswith("catalog://"):
        raise DetlibError(
            f"{source} is a Caffe2 file, which is not supported. For ImageNet weights, set "
            "MODEL.WEIGHT hf://timm/resnet50.tv_in1k."
        )
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        raise DetlibError(f"There is no weights file at {path}.")
    return path


def _from_hub(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    parts = source.removeprefix("hf://").split("/", 2)
    repository, file = "/".join(parts[:2]), parts[2] if len(parts) > 2 else "model.safetensors"
    try:
        with contextlib.suppress(FileNotFoundError):
            return Path(hf_hub_download(repository, file, local_files_only=True))
        logger.info("Downloading %s", source)
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub client's errors share no base class
        raise DetlibError(
            f"Cannot download {source}: {str(error).strip().splitlines()[0]}\n"
            f"Without a network, copy its {file} here and set MODEL.WEIGHT to that path."
        ) from error


def _from_url(url: str) -> Path:
    cache = Path(os.environ.get("TORCH_MODEL_ZOO") or Path(torch.hub.get_dir()).parent / "models")
    # Many addresses end in the same file name.
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = cache / f"{digest}-{Path(urlparse(url).path).name}"
    if not path.is_file():
        logger.info("Downloading %s to %s", url, path)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        except (OSError, ValueError) as error:
            raise DetlibError(f"Cannot download {url}: {error}") from error
    return path
