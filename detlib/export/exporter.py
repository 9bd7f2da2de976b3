"""Writing an export, and proving that it matches the eager model."""

import importlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detlib import __version__, ops, precision
from detlib.config import Config, num_classes
from detlib.errors import DetlibError
from detlib.export import verify
from detlib.export.batched import BatchedModel, one_at_a_time
from detlib.export.serving import ServingModel, example_outputs, folded_copy
from detlib.export.torchscript import METADATA
from detlib.export.triton_server import model_config
from detlib.inference.loading import choose_strategy, find_trained, load_trained
from detlib.inference.step import observe_dtypes
from detlib.modeling.quantisation import round_weights_for_onnx
from detlib.precision import Strategy
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.devices import resolve_device
from detlib.utils.files import PathLike
from detlib.utils.outputs import Outputs

logger = logging.getLogger(__name__)

FORMATS = ("torchscript", "pt2", "onnx", "triton")
_LARGEST_BATCH, _LONGEST_SIDE = 256, 16384


class _Form(NamedTuple):
    format: str
    output: Path
    batch: int | None
    size: Sequence[int] | None


def export(
    checkpoint: PathLike,
    format: str,
    output: PathLike,
    config_file: PathLike | None = None,
    overrides: Sequence[Any] = (),
    *,
    batch: int | None = None,
    size: Sequence[int] | None = None,
) -> dict[str, Any]:
    """What `detlib export` does. Nothing is written unless it matches the eager model.

    With `size`, a height and a width, it takes `batch` such images. Returns the file's metadata.
    """
    output = Path(output).expanduser()
    form = _Form(format, output, 1 if size and batch is None else batch, size)
    cfg, weights = find_trained(checkpoint, config_file, overrides)
    _check(form, cfg, weights)
    folder, names = output.parent, [output.name]
    if format == "triton":
        folder, names = output, ["1/model.pt", "config.pbtxt", METADATA]
    files = Outputs(folder)
    files.claim(dict.fromkeys(names, weights.identity))

    with tempfile.TemporaryDirectory() as scratch, ops.force_kernels(False):
        draft = Path(scratch) / "model"
        metadata, outputs, compared = _write_and_compare(cfg, weights, form, draft)
        if not compared:  # To agree on nothing proves nothing, so a copy keeps every box.
            cfg.MODEL.ROI_HEADS.SCORE_THRESH = cfg.MODEL.RETINANET.INFERENCE_TH = 0.0
            *_, compared = _write_and_compare(cfg, weights, form, draft.with_name("all"))
        files.write(names[0], draft.read_bytes())
    if format == "triton":
        files.write("config.pbtxt", model_config(outputs, form.batch, size).encode())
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
    if obstacles := metadata.get("tensorrt_obstacles"):
        logger.warning("TensorRT's parser does not list these parts: %s.", ", ".join(obstacles))
    return metadata


def _check(form: _Form, cfg: Config, weights: WeightsFile) -> None:
    format, output, batch, size = form
    if format not in FORMATS:
        raise DetlibError(f"The export format is one of {', '.join(FORMATS)}, not {format!r}.")
    if batch is not None:
        if size is None or len(size) != 2:
            raise DetlibError("--batch needs --size H W, because a batch has one shape.")
        if not (0 < batch <= _LARGEST_BATCH and 0 < min(size) <= max(size) <= _LONGEST_SIDE):
            raise DetlibError(f"--batch is 1 to {_LARGEST_BATCH}, and --size 1 to {_LONGEST_SIDE}.")
    if cfg.TEST.BBOX_AUG.ENABLED:
        raise DetlibError(
            "Test-time augmentation cannot be exported. Set TEST.BBOX_AUG.ENABLED False."
        )
    if cfg.TEST.TILE:
        raise DetlibError("Tiling cannot be exported. Set TEST.TILE 0, and cut the tiles yourself.")
    target = output / "1" / "model.pt" if format == "triton" else output
    if target.is_dir() or (format == "triton" and output.is_file()):
        kind = "a folder" if format == "triton" else "a file"
        raise DetlibError(f"The output of a {format} export is {kind}, and {output} is not.")
    if target.exists() and target.samefile(weights.path):
        raise DetlibError(f"The output {output} is the checkpoint itself. Choose another name.")


def _file_dtype(cfg: Config, requested: Strategy, format: str) -> torch.dtype:
    """Servers take no bfloat16, and most processors only emulate float16."""
    if requested.dtype == torch.int8 and format != "onnx":
        raise DetlibError("int8 exports only to ONNX. For this format, add DTYPE float32.")
    if requested.dtype.itemsize != 2:
        return requested.dtype
    was_asked_for = cfg.DTYPE != "auto" and requested.dtype == torch.float16
    is_for_a_gpu = resolve_device(cfg.MODEL.DEVICE).type == "cuda"
    return torch.float16 if was_asked_for or is_for_a_gpu else torch.float32


def _write_and_compare(
    cfg: Config, weights: WeightsFile, form: _Form, draft: Path
) -> tuple[dict[str, Any], dict[str, torch.Tensor], int]:
    module = "torchscript" if form.format == "triton" else form.format
    backend = importlib.import_module(f"detlib.export.{module}")
    # The file runs elsewhere, so the recorded strategy need not suit this machine.
    requested = choose_strategy(cfg, weights, device="cpu")
    dtype = _file_dtype(cfg, requested, form.format)
    trained = load_trained(cfg, weights, precision.build("float32_ieee", cfg.MODEL.DEVICE))
    cfg, strategy = trained.cfg, trained.strategy
    folded = folded_copy(trained.model, dtype if dtype.is_floating_point else torch.float32)
    if dtype == torch.int8:
        requested.prepare(folded.cpu())
        requested.load_state_dict(weights.precision)
        round_weights_for_onnx(folded)
    outputs = example_outputs(trained.model)
    is_onnx = form.format == "onnx"
    metadata = {
        "detlib": __version__,
        "source": trained.source | {"weights": weights.path.name},  # The folder is private.
        "dtype": str(dtype).removeprefix("torch."),
        "strategy": requested.name,
        "observed": observe_dtypes(folded, requested if dtype == torch.int8 else strategy),
        "classes": list(cfg.MODEL.CLASS_NAMES),
        "num_classes": num_classes(cfg),
        "outputs": list(outputs),
        "stuff": list(cfg.MODEL.PANOPTIC.STUFF_NAMES),
        "keypoints": list(cfg.MODEL.KEYPOINT_NAMES),
        "needs": "only standard ONNX operators" if is_onnx else "torchvision's operators",
    }
    logger.info("Exporting %s", weights.path)
    served: ServingModel | BatchedModel = ServingModel(cfg, folded.cpu(), list(outputs))
    if form.batch and form.size:
        served = BatchedModel(cfg, folded, list(outputs), form.batch, form.size)
        metadata |= {"batch": form.batch, "size": list(form.size), "outputs": [*outputs, "count"]}
    backend.write(served, draft, metadata)
    exported, images = backend.load(draft, strategy.device), verify.probe_images(cfg, form.size)
    if form.batch:
        exported = one_at_a_time(exported, list(images.values()), form.batch, list(outputs))
    eager = ServingModel(cfg, trained.model, list(outputs))
    with torch.no_grad(), strategy.autocast():
        compared = verify.compare(exported, eager, list(outputs), images, dtype, form.output)
    return metadata, outputs, compared
