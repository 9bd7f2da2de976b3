"""Exporting a detector for serving."""

import importlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from detlib import __version__, ops, precision
from detlib.config import Config, num_classes
from detlib.errors import DetlibError
from detlib.export import verify
from detlib.export.serving import ServingModel, example_outputs, folded_copy
from detlib.export.torchscript import METADATA
from detlib.export.triton_server import model_config
from detlib.inference.loading import choose_strategy, find_trained, load_trained
from detlib.inference.step import observe_dtypes
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.files import PathLike
from detlib.utils.outputs import Outputs

logger = logging.getLogger(__name__)

FORMATS = ("torchscript", "onnx", "triton")


def export(
    checkpoint: PathLike,
    format: str,
    output: PathLike,
    config_file: PathLike | None = None,
    overrides: Sequence[Any] = (),
) -> dict[str, Any]:
    """What `detlib export` does. Nothing is written unless it matches the eager model.

    Returns the metadata that the file records.
    """
    if format not in FORMATS:
        raise DetlibError(f"The export format is one of {', '.join(FORMATS)}, not {format!r}.")
    cfg, weights = find_trained(checkpoint, config_file, overrides)
    if cfg.TEST.BBOX_AUG.ENABLED:
        raise DetlibError(
            "Test-time augmentation cannot be exported. Set TEST.BBOX_AUG.ENABLED False."
        )
    output = Path(output).expanduser()
    target = output / "1" / "model.pt" if format == "triton" else output
    if target.is_dir() or (format == "triton" and output.is_file()):
        kind = "a folder" if format == "triton" else "a file"
        raise DetlibError(f"The output of a {format} export is {kind}, and {output} is not.")
    if target.exists() and target.samefile(weights.path):
        raise DetlibError(f"The output {output} is the checkpoint itself. Choose another name.")
    folder, names = output.parent, [output.name]
    if format == "triton":
        folder, names = output, ["1/model.pt", "config.pbtxt", METADATA]
    files = Outputs(folder)
    files.claim(dict.fromkeys(names, weights.identity))

    with tempfile.TemporaryDirectory() as scratch, ops.force_kernels(False):
        draft = Path(scratch) / "model"
        metadata, outputs, compared = _write_and_compare(cfg, weights, format, draft, output)
        if not compared:  # To agree on nothing proves nothing, so a copy keeps every box.
            cfg.MODEL.ROI_HEADS.SCORE_THRESH = cfg.MODEL.RETINANET.INFERENCE_TH = 0.0
            other = draft.with_name("all")
            *_, compared = _write_and_compare(cfg, weights, format, other, output)
        files.write(names[0], draft.read_bytes())
    if format == "triton":
        files.write("config.pbtxt", model_config(outputs).encode())
        files.write_json(METADATA, metadata, indent=2)
    logger.info(
        "Wrote %s in %s (DTYPE %s; observed %s in the backbone and %s in the heads). It matches "
        "the eager model on %d detections in 4 images. It needs %s.",
        output,
        metadata["dtype"],
        metadata["strategy"],
        *metadata["observed"].values(),
        compared,
        metadata["needs"],
    )
    return metadata


def _write_and_compare(
    cfg: Config, weights: WeightsFile, format: str, draft: Path, output: Path
) -> tuple[dict[str, Any], dict[str, torch.Tensor], int]:
    backend = importlib.import_module(
        f"detlib.export.{'onnx' if format == 'onnx' else 'torchscript'}"
    )
    # The file runs elsewhere, so the recorded strategy need not suit this machine.
    requested = choose_strategy(cfg, weights, device="cpu")
    # Servers take no bfloat16.
    dtype = torch.float16 if requested.dtype.itemsize == 2 else torch.float32
    trained = load_trained(cfg, weights, precision.build("float32_ieee", cfg.MODEL.DEVICE))
    cfg, strategy = trained.cfg, trained.strategy
    folded = folded_copy(trained.model, dtype)
    outputs = example_outputs(trained.model)
    metadata = {
        "detlib": __version__,
        "source": trained.source | {"weights": weights.path.name},  # The folder is private.
        "dtype": str(dtype).removeprefix("torch."),
        "strategy": requested.name,
        "observed": observe_dtypes(folded, strategy),
        "classes": list(cfg.MODEL.CLASS_NAMES),
        "num_classes": num_classes(cfg),
        "outputs": list(outputs),
        "keypoints": list(cfg.MODEL.KEYPOINT_NAMES),
        "needs": "only standard ONNX operators" if format == "onnx" else "torchvision's operators",
    }
    logger.info("Exporting %s", weights.path)
    backend.write(ServingModel(cfg, folded.cpu(), list(outputs)), draft, metadata)
    exported = backend.load(draft, strategy.device)
    eager = ServingModel(cfg, trained.model, list(outputs))
    with torch.no_grad(), strategy.autocast():
        images = verify.probe_images(cfg)
        compared = verify.compare(exported, eager, list(outputs), images, dtype, output)
    return metadata, outputs, compared
