"""Finding the images that an annotation file refers to."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from detlib.errors import DetlibError, bullets, shortened
from detlib.utils.paths import Finder

_NAMES_TRIED = 50


def find_images(annotations: Path, folder: Path | None, names: Sequence[str]) -> list[str]:
    """A path for each file name, in `folder` or else where labelling tools put their images."""
    names = [name.replace("\\", "/") for name in names]
    finder = Finder()
    folders = list(map(finder.find, [folder] if folder else _usual_folders(annotations)))
    sample = names[:: max(1, len(names) // _NAMES_TRIED)]

    def found(place: Path, bare: bool) -> int:
        return sum(
            os.path.isfile(finder.find(place / (PurePosixPath(n).name if bare else n)))
            for n in sample
        )

    # Names may carry the folders of the machine that they were labelled on. Dropping those is
    # safe only while it keeps them apart.
    droppable = len({name.rpartition("/")[2] for name in names}) == len(set(names))
    options = [(place, False) for place in folders]
    if droppable:
        options += [(place, True) for place in folders]
    place, bare = max(options, key=lambda option: found(*option))
    if names and not found(place, bare):
        raise DetlibError(
            f"Cannot find the images of {annotations}, such as {shortened(names[0])}. Looked in:"
            f"{bullets([str(place) for place in folders])}\n"
            f"Name their folder like this: {annotations.name}::path/to/images"
        )
    return [os.path.join(place, name.rpartition("/")[2] if bare else name) for name in names]


def _usual_folders(annotations: Path) -> list[Path]:
    split = annotations.stem.rpartition("_")[2]  # For instances_val2017, it is val2017.
    inner = [f"images/{split}", split, annotations.stem, "", "images", "data", "JPEGImages"]
    inner.append("coco")  # LVIS labels COCO's images.
    here = annotations.parent
    return list(dict.fromkeys(base / name for base in (here, here.parent) for name in inner))
