"""Recognising a dataset from its path alone: its format, and its own splits if it has some."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from detlib.errors import DetlibError
from detlib.formats import png_masks, yolo_yaml
from detlib.formats.images import image_suffixes
from detlib.formats.pictures import CLASS_LISTS, find_class_list
from detlib.formats.unread import READ, advice_on, looks_like
from detlib.formats.voc import xml_files
from detlib.formats.yolo import label_folders
from detlib.utils.paths import Finder, entries, files_ending, find_path, folded, walk

# What a split may be called, and which it then is.
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "pngimages")
_MASK_FOLDERS = re.compile(r".*masks?|segmentationobject|instances?|labels?|annotations?")
_CLASS_MAP_FOLDERS = ("classes", "segmentationclass")
_NOT_LABELS = (*CLASS_LISTS, "train.txt", "val.txt", "valid.txt", "test.txt")


class Layout(NamedTuple):
    name: str
    factory: str  # The name of a class in `detlib.data.datasets`.
    args: dict[str, Any]


# A dataset with no splits has one layout, under the empty name.
Layouts = dict[str, Layout]


def recognise(path: Path, images: Path | None = None) -> Layouts:
    """`images` is their folder, if the user has named it. Any other file is taken as COCO's."""
    folders = [part.lower() for part in path.parts[-3:-1]]
    if path.suffix.lower() == ".txt" and folders == ["imagesets", "main"] and path.is_file():
        arguments = {"data_dir": path.parents[2], "split": path.stem, "img_dir": images}
        return {"": Layout(path.stem, "PascalVOCDataset", arguments)}
    if path.is_dir():
        layouts = _in_folder(path, images) or _in_only_subfolder(path, images)
    elif path.suffix.lower() in yolo_yaml.SUFFIXES and path.is_file():
        layouts = _of_yaml(path)
    else:
        layouts = {"": _coco(path, images)}
    if len(layouts) > 1:
        return {split: x._replace(name=split) for split, x in layouts.items()}
    return {"": next(iter(layouts.values())) if layouts else _last_resort(path, images)}


def _in_folder(folder: Path, images: Path | None) -> Layouts:
    if xml_files(folder):
        arguments = {"data_dir": folder, "split": None, "img_dir": images}
        return {"": Layout(folder.name, "PascalVOCDataset", arguments)}
    json_files = _json_files(folder)
    labelme = any(looks_like(file, "LabelMe") for file in json_files[:20])
    coco = [] if labelme else [file for file in json_files[:100] if looks_like(file, "COCO")]
    if len(coco) == 1:
        is_in_a_split = coco[0].parent != folder and coco[0].parent.name.lower() in SPLITS
        if not is_in_a_split:
            return {"": _coco(coco[0], images)}
    if (file := yolo_yaml.find_yaml(folder)) and not coco:
        return _of_yaml(file)
    if splits := _split_folders(folder, images) or _split_files(coco, images):
        return splits
    if labelme:
        return {"": Layout(folder.name, "LabelMeDataset", {"data_dir": folder, "img_dir": images})}
    return {} if coco else _beside_images(folder, images)


def _in_only_subfolder(folder: Path, images: Path | None) -> Layouts:
    """An archive often unpacks into a folder within a folder."""
    inner = _subfolders(folder)
    return _in_folder(inner[0], images) if len(inner) == 1 else {}


def _subfolders(folder: Path) -> list[Path]:
    others = (x for x in entries(folder) if x.suffix.lower() not in image_suffixes())
    return [path for path in others if path.name != "__MACOSX" and path.is_dir()]


def _json_files(folder: Path) -> list[Path]:
    places = [folder, *_subfolders(folder)]
    return [file for place in places for file in files_ending(place, {".json"})]


def _coco(path: Path, images: Path | None) -> Layout:
    return Layout(path.stem, "COCODataset", {"ann_file": path, "root": images})


def _of_yaml(path: Path) -> Layouts:
    return {
        split: Layout(path.parent.name, "YOLODataset", {"images": places, "yaml_file": path})
        for split, places in yolo_yaml.splits_of(path).items()
        if split != "test" or not all(map(_is_unlabelled, places))
    }


def _is_unlabelled(place: Path) -> bool:
    """A split may be a folder of folders, or a list of images, and then its reader judges."""
    return bool(files_ending(place, image_suffixes())) and not _has_yolo_labels(place)


def _by_split(folder: Path, read: Callable[[Path], Layouts]) -> Layouts:
    """An empty split is left out, and so is a `test` with no labels, as a competition's is."""
    splits: Layouts = {}
    unread: dict[str, Path] = {}
    for place in _subfolders(folder):
        split = SPLITS.get(place.name.lower())
        if split is None:
            continue
        found = read(place)
        if len(found) == 1:
            if split in splits:
                raise DetlibError(f"{folder} has two folders for its {split} split. Name one.")
            (splits[split],) = found.values()
        elif split != "test" and any(walk(place)):
            unread[split] = place
    if splits:  # Otherwise the folders may hold only images, whose labels are elsewhere.
        for split, place in unread.items():
            if split not in splits:
                splits[split] = _unread_split(place)
    return splits


def _unread_split(place: Path) -> Layout:
    try:
        return _last_resort(place, None)
    except DetlibError as error:
        raise DetlibError(
            f"{error} To use only the labels of another split, name its file or folder."
        ) from error


def _split_folders(folder: Path, images: Path | None) -> Layouts:
    return _by_split(folder, lambda x: _in_folder(x, images and _inner(images, x.name)))


def _inner(folder: Path, name: str) -> Path:
    inner = find_path(folder / name)
    return inner if inner.is_dir() else folder


def _split_files(files: list[Path], images: Path | None) -> Layouts:
    """Files such as train.json and instances_val2017.json, if each is another split."""
    splits: Layouts = {}
    for file in files:
        named = {SPLITS[x] for x in re.findall("[a-z]+", file.stem.lower()) if x in SPLITS}
        if len(named) != 1 or named <= splits.keys():
            return {}
        splits[named.pop()] = _coco(file, images)
    return splits


def _beside_images(folder: Path, images: Path | None) -> Layouts:
    """The formats in which each image has a text file or a mask."""
    inner = {path.name.lower(): path for path in _subfolders(folder)}
    images = images or next((inner[name] for name in _IMAGE_FOLDERS if name in inner), folder)
    masks = [path for name, path in inner.items() if _MASK_FOLDERS.fullmatch(name)]
    class_maps = next((inner[name] for name in _CLASS_MAP_FOLDERS if name in inner), None)

    def labelled(place: Path) -> Layouts:
        def below(root: Path) -> Path:
            return find_path(root / place.relative_to(images))

        if _has_yolo_labels(place):
            return {"": Layout(folder.name, "YOLODataset", {"images": (place,)})}
        found = [x for x in map(below, masks) if files_ending(x, png_masks.SUFFIXES)]
        stems = (file.stem for file in files_ending(place, png_masks.SUFFIXES))
        if not found and any(map(png_masks.MASK_WORD.search, stems)):
            found = [place]
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise DetlibError(f"{folder} has masks in both {names}. Move one of them away.")
        if not found:
            return {}
        arguments = {"img_dir": place, "mask_dir": found[0]}
        arguments |= {"class_dir": below(class_maps)} if class_maps else {}
        return {"": Layout(folder.name, "MaskDataset", arguments)}

    if layouts := _by_split(images, labelled) or labelled(images):
        return layouts
    # Darknet and CVAT keep images and labels together, in folders of any name.
    places = tuple(filter(_has_yolo_labels, inner.values())) if find_class_list([folder]) else ()
    return {"": Layout(folder.name, "YOLODataset", {"images": places})} if places else {}


def _has_yolo_labels(images: Path) -> bool:
    """Other tools keep text files beside images too, but theirs do not begin with numbers."""
    stems = {folded(file.stem) for file in files_ending(images, image_suffixes())}
    for place in label_folders(images, Finder()):
        for file in files_ending(place, {".txt"}):
            if folded(file.stem) in stems and file.name.lower() not in _NOT_LABELS:
                if re.match(rb"\W*\d", _start_of(file)):
                    return True
    return False


def _start_of(file: Path) -> bytes:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return opened.read(64)
    return b""


def _last_resort(folder: Path, images: Path | None) -> Layout:
    files = _json_files(folder)
    if not any(looks_like(file, "COCO") for file in files[:100]) and (advice := advice_on(folder)):
        raise DetlibError(advice)
    if len(files) == 1:  # Its reader says what is wrong with it.
        return _coco(files[0], images)
    if files:
        found = ", ".join(str(file.relative_to(folder)) for file in files[:8])
        raise DetlibError(f"Name the annotation file to use in {folder}. Its JSON files: {found}.")
    raise DetlibError(f"{folder} holds no labels in a format that detlib reads: {READ}.")
