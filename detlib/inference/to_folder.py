"""Predicting on files and folders, into a folder of JSON and pictures."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detlib.data.images import check_images, read_image
from detlib.errors import DetlibError, bullets
from detlib.inference.predictor import Predictor, image_files
from detlib.inference.result import Prediction
from detlib.utils.files import write_json
from detlib.utils.parallel import ordered_map

logger = logging.getLogger(__name__)

_THREADS = 4


def predict_files(
    predictor: Predictor, inputs: Sequence[Path], output: Path, min_score: float = 0.5
) -> None:
    """Write `predictions.json`, and to `pictures/` the detections that reach `min_score`."""
    pictures = _picture_paths(inputs, output / "pictures")
    checked = check_images(list(map(str, pictures)), [(0, 0)] * len(pictures))
    if problems := [result for result in checked if isinstance(result, str)]:
        raise DetlibError(f"Some of the inputs cannot be used:{bullets(problems)}")

    def finish(item: tuple[Path, Prediction]) -> dict[str, Any]:
        file, prediction = item
        pictures[file].parent.mkdir(parents=True, exist_ok=True)
        prediction.above(min_score).draw(read_image(file)).save(
            pictures[file], quality=90, compress_level=1
        )
        width, height = prediction.size
        return {
            "file": str(file),
            "width": width,
            "height": height,
            "detections": prediction.to_json(),
        }

    rows: list[dict[str, Any]] = []
    predictions = tqdm(predictor.stream(pictures), total=len(pictures), unit="img", disable=None)
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            items = zip(pictures, predictions, strict=True)
            for row in ordered_map(pool, finish, items, ahead=2 * _THREADS):
                rows.append(row)
        finally:  # What is done is kept, also if an image turns out to be cut short.
            if rows:
                write_json(output / "predictions.json", rows)
    logger.info("Wrote predictions.json and %d pictures to %s", len(rows), output.absolute())


def _picture_paths(inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """A distinct picture for each image, which mirrors its place in its input folder."""
    pictures: dict[Path, Path] = {}
    taken: set[str] = set()
    own = folder.resolve()
    for given in (path.expanduser() for path in inputs):
        if given.resolve().is_relative_to(own):
            raise DetlibError(f"{given} would be drawn over. Choose another --output.")
        for file in image_files(given):
            if file in pictures or file.resolve().is_relative_to(own):
                continue
            name = file.relative_to(given) if given.is_dir() else Path(file.name)
            if name.suffix.lower() not in (".jpg", ".jpeg", ".png"):
                name = name.with_name(f"{name.name}.jpg")
            unique, copies = name, 1
            while str(unique).lower() in taken:
                copies += 1
                unique = name.with_stem(f"{name.stem}-{copies}")
            taken.add(str(unique).lower())
            pictures[file] = folder / unique
    return pictures
