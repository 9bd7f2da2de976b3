"""Images with PNG masks, in which each object has a value or a colour of its own."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlib.errors import DataProblems, DetlibError
from detlib.formats.annotations import MAX_OBJECTS_PER_IMAGE, Annotations
from detlib.formats.images import opened_image
from detlib.formats.names import is_background
from detlib.formats.pictures import (
    find_class_list,
    lookup_key,
    pictures_in,
    read_class_list,
    report_unpaired,
)
from detlib.structures.rle import masks_by_value
from detlib.utils.parallel import usable_cores
from detlib.utils.paths import folded

SUFFIXES = (".png", ".tif", ".tiff")
# A mask has its image's name, or that name with one of these words.
MASK_WORD = re.compile(r"[-_ .](masks?|labels?|instances?|seg|gt)$|^mask[-_]", re.IGNORECASE)
_VOID = 255  # In a palette image, this marks the outlines that Pascal VOC leaves undecided.
_ONE_CLASS = "object"


def read_png_masks(images: Path, masks: Path, class_maps: Path | None = None) -> Annotations:
    """In `class_maps`, a pixel holds the number of its class in the list of classes, from 1."""
    mask_files = [x for x in pictures_in(masks) if x.suffix.lower() in SUFFIXES]
    if masks == images:
        mask_files = [x for x in mask_files if MASK_WORD.search(x.stem)]
    pictures = sorted(set(pictures_in(images)) - set(mask_files))
    paired = _paired(pictures, images, mask_files, masks)
    if not any(paired):
        raise DetlibError(
            f"No image in {images} has a mask in {masks}. That of a.jpg is a.png or a_mask.png."
        )
    maps: list[Path | None] = [None] * len(pictures)
    if class_maps is not None:
        maps = _paired(pictures, images, pictures_in(class_maps), class_maps)
    classes = _classes(masks, class_maps)
    report_unpaired(masks, paired.count(None), sorted(set(mask_files).difference(paired)))

    def read(file: Path | None, class_map: Path | None) -> list[dict[str, Any]] | str:
        if file is not None and class_maps is not None and class_map is None:
            return f"{file} has no map of its classes in {class_maps}."
        try:
            return _objects(file, class_map, classes) if file else []
        except DetlibError as error:
            return str(error)

    with ThreadPoolExecutor(usable_cores()) as pool:
        found = list(pool.map(read, paired, maps))
    if problems := [rows for rows in found if isinstance(rows, str)]:
        raise DataProblems({str(masks): problems})
    by_image = [rows for rows in found if isinstance(rows, list)]
    _refuse_merged_objects(masks, by_image)
    names = [picture.relative_to(images).as_posix() for picture in pictures]
    contents = {
        "images": [{"id": name, "file_name": name} for name in names],
        "annotations": [
            row | {"image_id": name}
            for name, rows in zip(names, by_image, strict=True)
            for row in rows
        ],
        "categories": [{"id": number, "name": name} for number, name in classes.items()],
    }
    return Annotations(contents, masks, image_folder=images)


def _paired(pictures: list[Path], images: Path, files: list[Path], root: Path) -> list[Path | None]:
    """The one of `files` that goes with each picture."""
    plain = {lookup_key(x.relative_to(root)): x for x in files}
    worded = {}
    for file in files:
        stem = MASK_WORD.sub("", file.stem, count=1)
        worded[folded((file.parent.relative_to(root) / stem).as_posix())] = file
    keys = [lookup_key(picture.relative_to(images)) for picture in pictures]
    return [plain.get(key) or worded.get(key) for key in keys]


def _classes(masks: Path, class_maps: Path | None) -> dict[int, str]:
    listed = find_class_list([masks, *masks.parents[:2]])
    names = read_class_list(listed) if listed else []
    if class_maps is not None and not names:
        raise DetlibError(f"{class_maps} needs a classes.txt beside it, with a name on each line.")
    names = names[1:] if names and is_background(names[0]) else names
    if class_maps is None and len(names) > 1:
        raise DetlibError(
            f"{listed} names {len(names)} classes, but nothing tells which of them an object in "
            f"{masks} is. Add a folder `classes` of PNG files that hold each pixel's class."
        )
    return dict(enumerate(names or [_ONE_CLASS], 1))


def _values(path: Path) -> NDArray[Any]:
    """A whole number for each pixel, where 0 is the background."""
    with opened_image(path) as (image, _):
        values = np.array(image)
        if image.mode == "P" and ((values > 0) & (values < _VOID)).any():
            values[values == _VOID] = 0
        if image.mode in ("LA", "RGBA"):
            values = values[..., :-1] * (values[..., -1:] > 0)
    if values.ndim == 3:
        values = values.astype(np.uint32)
        is_grey = (values == values[..., :1]).all()
        return values[..., 0] if is_grey else values @ (256 ** np.arange(values.shape[2]))
    return values.astype(np.int64) if values.dtype.kind in "bf" else values


def _objects(path: Path, class_map: Path | None, classes: dict[int, str]) -> list[dict[str, Any]]:
    ids = _values(path)
    changes = ids[1:] != ids[:-1]
    if len(np.unique(ids[1:][changes])) > MAX_OBJECTS_PER_IMAGE:
        raise DetlibError(f"{path} has more than the limit of {MAX_OBJECTS_PER_IMAGE:,} objects.")
    masks = {value: mask for value, mask in masks_by_value(ids).items() if value}
    # The greys of a blurred outline are scattered, with hardly two pixels in a row.
    scattered = sum(mask["counts"][1::2].mean() < 1.5 for mask in masks.values())
    if len(masks) >= 10 and scattered > len(masks) / 2:
        raise DetlibError(
            f"{path} has {len(masks)} values, most of them scattered, as if it had been smoothed "
            "or saved as a JPEG. Each object needs one exact value."
        )
    labels = dict.fromkeys(masks, 1) if class_map is None else _commonest(ids, class_map)
    if unknown := {labels[value] for value in masks} - classes.keys():
        raise DetlibError(
            f"{class_map} gives an object the class {min(unknown)}, but the classes are numbered "
            f"from 1 to {len(classes)}."
        )
    return [
        {"id": value, "category_id": labels[value], "segmentation": mask}
        for value, mask in masks.items()
    ]


def _commonest(ids: NDArray[Any], class_map: Path) -> dict[int, int]:
    """For each object, the class that most of its pixels have."""
    labels = _values(class_map)
    if labels.shape != ids.shape:
        raise DetlibError(f"{class_map} is not the size of its mask.")
    inside = ids != 0
    pairs = ids[inside].astype(np.int64) << 32 | labels[inside].astype(np.int64)
    pairs, counts = np.unique(pairs, return_counts=True)
    return {pair >> 32: pair & 0xFFFFFFFF for pair in pairs[counts.argsort()].tolist()}


def _refuse_merged_objects(masks: Path, by_image: list[list[dict[str, Any]]]) -> None:
    """A mask that only tells objects from background would train them all as one."""
    single = [rows[0]["segmentation"] for rows in by_image if len(rows) == 1]
    if any(len(rows) > 1 for rows in by_image) or not single:
        return
    if (apart := sum(map(_lies_apart, single))) > len(single) / 4:
        raise DetlibError(
            f"Each mask in {masks} has only one value, and in {apart} of them it covers separate "
            "things, which would train as one object. Give each object its own value, for "
            "instance with scipy.ndimage.label."
        )


def _lies_apart(mask: dict[str, Any]) -> bool:
    """Whether an empty row or column parts the mask, with a fifth of it or more on each side."""
    inside = (np.arange(len(mask["counts"])) % 2 == 1).repeat(mask["counts"])
    for axis in (0, 1):
        amounts = inside.reshape(mask["size"][::-1]).sum(axis)
        before = amounts.cumsum() / amounts.sum()
        if ((amounts == 0) & (before > 0.2) & (before < 0.8)).any():
            return True
    return False
