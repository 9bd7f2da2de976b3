"""Turning a `MODEL.WEIGHT` value into a local file."""

import contextlib
import hashlib
import http.client
import logging
import os
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlparse

import torch

from detlib.errors import DetlibError
from detlib.pretrained import zoo
from detlib.pretrained.containers import load_contents
from detlib.pretrained.model_catalog import DETECTRON
from detlib.pretrained.run_weights import best_of_run

logger = logging.getLogger(__name__)


def locate_weights(source: str) -> Path:
    """The file that `source` names, downloaded into a cache first if need be."""
    if source.startswith(zoo.PREFIX):
        return _from_zoo(zoo.find(source))
    if source.startswith("detectron2://"):
        source = zoo.ADDRESSES["detectron2"] + source.removeprefix("detectron2://")
    if published := next((model for model in zoo.MODELS if model.url == source), None):
        return _from_zoo(published)
    if source.startswith("hf://"):
        return _from_hub(source)
    if source.startswith(("http://", "https://")):
        return _from_url(source)
    path = Path(os.path.expanduser(source)).absolute()
    if os.path.isdir(path):
        return best_of_run(path)
    if not os.path.isfile(path):
        raise DetlibError(f"There is no weights file at {path}.")
    return path


def _from_hub(source: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    parts = source.removeprefix("hf://").split("/", 2)
    repository, file = "/".join(parts[:2]), parts[2] if len(parts) > 2 else "model.safetensors"
    try:
        with contextlib.suppress(FileNotFoundError):
            return Path(hf_hub_download(repository, file, local_files_only=True))
        logger.info("Downloading %s", source)
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub client's errors share no base class.
        # The client reports most refusals as a miss in its cache, with the refusal as the cause.
        causes = [error, error.__cause__]
        responses = [getattr(cause, "response", None) for cause in causes]
        status = next((x.status_code for x in responses if x is not None), 0)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            advice = "It is gated: accept its terms on huggingface.co, then run `hf auth login`."
        elif any(isinstance(cause, errors.HFValidationError) for cause in causes):
            advice = "Write it as hf://owner/name, or hf://owner/name/file."
        elif status in (401, 403, 404):
            advice = (
                f"The hub answers {status}: it has no {file} in {repository}, or it is private. "
                "Check the spelling, or run `hf auth login`."
            )
        else:
            reason = str(error).strip().partition("\n")[0]
            advice = f"{reason}\nWithout a network, copy its {file} here and give that path."
        raise DetlibError(f"Cannot download {source}. {advice}") from error


def _from_zoo(model: zoo.Published) -> Path:
    """The cache is torchvision's own, so what it has downloaded is found."""
    path = Path(torch.hub.get_dir(), "checkpoints", model.file_name)
    if path.is_file():
        if not model.matches(path):
            raise DetlibError(
                f"{path} does not have the hash in its name. Delete it, and try again."
            )
        return path
    logger.info("Downloading %s to %s", model.url, path)
    try:
        _download(model.url, path, model)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DetlibError(
            f"Cannot download {model.name}: {error}\nOn a machine with a network, fetch "
            f"{model.url} and copy it to {path}.\nTo train from ImageNet weights instead, use "
            "--config-file finetune.yaml, or finetune_cpu.yaml."
        ) from error
    return path


def _from_url(url: str) -> Path:
    cache = Path(os.environ.get("TORCH_MODEL_ZOO") or Path(torch.hub.get_dir()).parent / "models")
    address = urlparse(url).path
    name = Path(address).name
    if not url.startswith(DETECTRON):  # Many addresses end in the same name.
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"
    elif name == "model_final.pkl":  # Upstream names them so, and its cache is found.
        name = address.replace("/", "_")
    if not (cache / name).is_file():
        logger.info("Downloading %s to %s", url, cache / name)
        try:
            _download(url, cache / name)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DetlibError(f"Cannot download {url}: {error}") from error
    return cache / name


def _download(url: str, path: Path, published: zoo.Published | None = None) -> None:
    """torch's downloader takes a cut connection, or a login page, for the file itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        torch.hub.download_url_to_file(url, str(draft), progress=sys.stderr.isatty())
        if published and not published.matches(draft):
            raise ValueError(
                f"the {draft.stat().st_size:,} bytes that came do not have the published hash."
            )
        try:
            load_contents(draft)
        except DetlibError:
            raise ValueError(
                f"the {draft.stat().st_size:,} bytes that came are not a whole weights file that "
                "is safe to load. The connection may have closed, or they may be a web page."
            ) from None
        draft.replace(path)
