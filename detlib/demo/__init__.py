"""Train, test and draw, on generated data, with nothing to download."""

import logging
from pathlib import Path
from typing import Any

from detlib.demo.shapes import write_shapes
from detlib.engine import load_config, train
from detlib.inference import Predictor
from detlib.inference.inputs import image_files
from detlib.inference.to_folder import predict_files

logger = logging.getLogger(__name__)

_PICTURES = 8


def run_demo(output: Path, overrides: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Returns the metrics on the held-out images."""
    output = output.absolute()
    logger.info("Generating a dataset of shapes in %s", output / "data")
    training = write_shapes(output / "data", "train", 600, seed=1)
    held_out = write_shapes(output / "data", "val", 60, seed=2)
    paths = ["DATASETS.TRAIN", [training], "DATASETS.TEST", [held_out], "OUTPUT_DIR", output]
    metrics = train(load_config("demo_shapes.yaml", [*paths, *overrides]))["val"]

    checkpoint = output / "model_final.pth"
    files = image_files(output / "data" / "val")[:_PICTURES]
    predict_files(Predictor(checkpoint), files, output, move_earlier=True)
    logger.info(
        "On held-out images: box AP50 %.2f, mask AP50 %.2f. Pictures are in %s",
        metrics["bbox"]["AP50"],
        metrics["segm"]["AP50"],
        output / "pictures",
    )
    return metrics
