"""What the formats that keep a label file for each image have in common."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from detlib.errors import DetlibError, bullets
from detlib.formats.images import image_suffixes
from detlib.formats.names import class_name
from detlib.utils.paths import find_path, folded, walk

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20
# LabelImg, labelme, Darknet, CVAT and Roboflow each have their own name for the list of classes.
CLASS_LISTS = ("classes.txt", "class_names.txt", "obj.names", "classes.names", "_darknet.labels")


def pictures_in(folder: Path) -> list[Path]:
    """The images at any depth."""
    return [path for path in walk(folder) if path.suffix.lower() in image_suffixes()]


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return path.read_bytes()


def read_lines(path: Path) -> list[str]:
    """Every line, blank ones too, without the spaces around it."""
    try:
        return [line.strip() for line in read_bytes(path).decode("utf-8-sig").splitlines()]
    except (OSError, ValueError) as error:
        raise DetlibError(f"Cannot read {path} as UTF-8 text: {error}") from error


def find_class_list(folders: Iterable[Path]) -> Path | None:
    files = (find_path(folder / name) for folder in folders for name in CLASS_LISTS)
    return next(filter(Path.is_file, files), None)


def read_class_list(path: Path) -> list[str]:
    """A name on each line."""
    names = [class_name(line) for line in read_lines(path) if line]
    if not names:
        raise DetlibError(f"{path} is empty. It needs a class name on each line.")
    return names


def lookup_key(path: Path) -> str:
    """An image and its label file differ in their suffix, and perhaps in their letter case."""
    return folded(path.with_suffix("").as_posix())


def report_unpaired(source: Path, unlabelled: int, unused: Sequence[Path] = ()) -> None:
    if unlabelled:
        logger.info("%s: %d images have no label file, and are background", source, unlabelled)
    if unused:
        names = bullets(list(map(str, unused)), 5)
        logger.warning("%s: %d label files have no image:%s", source, len(unused), names)
