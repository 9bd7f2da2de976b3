"""A Pascal VOC folder."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

from detlib.errors import DetlibError, bullets
from detlib.formats.annotations import Annotations
from detlib.formats.images import image_suffixes
from detlib.formats.names import class_name
from detlib.formats.objects import is_set
from detlib.formats.unread import advice_on
from detlib.utils.paths import files_ending, find_path, folded

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_MAX_FILE_BYTES = 64 * 2**20


def xml_files(folder: Path) -> list[Path]:
    """Those in `Annotations`, or else those in the folder itself, where LabelImg puts them."""
    files = files_ending(find_path(folder / "Annotations"), {".xml"})
    return files or files_ending(folder, {".xml"})


def read_voc(folder: Path, split: str | None, images: Path | None = None) -> Annotations:
    """The images in `ImageSets/Main/<split>.txt`, or all. Difficult objects become crowds."""
    files = xml_files(folder)
    if split is not None:
        files = _listed(find_path(folder / "ImageSets" / "Main" / f"{split}.txt"), files)
    images = images or _image_folder(folder)
    pictures = files_ending(images, image_suffixes())
    by_name = _by_any_case([(file.name, file) for file in pictures])
    by_stem = _by_any_case([(file.stem, file) for file in pictures])
    rows: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    problems = []
    for path in files:
        try:
            root = _parse(path)
            for number, node in enumerate(root.findall("object"), 1):
                objects.append(_object(node, number, path.stem))
        except (OSError, ValueError, SyntaxError, LookupError) as error:
            problems.append(f"{path}: {error}")
            continue
        # Files are often renamed together, which leaves the name inside the XML stale.
        named = _lookup(by_name, PureWindowsPath(root.findtext("filename") or "").name.strip())
        picture = _lookup(by_stem, path.stem) or named
        if named is not None and named.stem == path.stem:
            picture = named
        size = {side: root.findtext(f"size/{side}") for side in ("width", "height")}
        name = picture.name if picture else f"{path.stem}.jpg"
        rows.append({"id": path.stem, "file_name": name, **size})
    if problems:
        raise DetlibError(f"Some annotations of {folder} cannot be read:{bullets(problems)}")

    found = {row["category_id"] for row in objects}
    standard = {name.lower() for name in found} <= set(CLASSES)
    ids = {name: number for number, name in enumerate(CLASSES if standard else sorted(found), 1)}
    for row in objects:
        row["category_id"] = ids[row["category_id"].lower() if standard else row["category_id"]]
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    contents = {"images": rows, "annotations": objects, "categories": categories}
    return Annotations(contents, folder, image_folder=images)


def _image_folder(folder: Path) -> Path:
    places = [find_path(folder / name) for name in ("JPEGImages", "images", "", "Annotations")]
    return next((place for place in places if files_ending(place, image_suffixes())), places[0])


def _by_any_case(files: list[tuple[str, Path]]) -> dict[str, Path]:
    """Of two files under one key, the first wins; and an exact key wins over one in lower case."""
    return {folded(key): file for key, file in reversed(files)} | dict(reversed(files))


def _lookup(files: dict[str, Path], key: str) -> Path | None:
    return files.get(key) or files.get(folded(key))


def _listed(split: Path, files: list[Path]) -> list[Path]:
    """A line is an image's name. It may have a suffix or a folder, or a class's flag after it."""
    try:
        lines = split.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise DetlibError(f"Cannot read the list {split} as UTF-8 text: {error}") from error
    by_stem = _by_any_case([(file.stem, file) for file in files])
    listed: dict[Path, None] = {}
    missing = []
    for line in filter(None, map(str.strip, lines)):
        path = PureWindowsPath(re.sub(r"\s+(-1|0|1)$", "", line))
        file = _lookup(by_stem, line) or _lookup(by_stem, path.name) or _lookup(by_stem, path.stem)
        if file is None:
            missing.append(line)
        else:
            listed[file] = None
    if missing:
        raise DetlibError(f"{split} lists images that have no XML file:{bullets(missing)}")
    return list(listed)


def _parse(path: Path) -> Any:
    """The root, with every tag in lower case and without its namespace."""
    from lxml import etree

    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError("it is over the limit of 64 MiB")
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    root = etree.fromstring(path.read_bytes(), parser)
    for node in root.iter(etree.Element):
        node.tag = etree.QName(node).localname.lower()
    if root.tag != "annotation":
        wrong = f"it holds <{root.tag}>, and a Pascal VOC file holds <annotation>"
        raise ValueError(f"{wrong}. {advice_on(path)}".strip())
    return root


def _object(node: Any, number: int, image: str) -> dict[str, Any]:
    x1, y1, x2, y2 = (float(_text(node, f"bndbox/{k}")) for k in ("xmin", "ymin", "xmax", "ymax"))
    return {
        "id": number,
        "image_id": image,
        "category_id": class_name(_text(node, "name")),
        "bbox": [x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1],  # Corners are inclusive, from 1.
        "ignore": is_set((node.findtext("difficult") or "").strip().replace("Unspecified", "")),
        "rotation": node.findtext("attributes/attribute[name='rotation']/value"),  # CVAT's
    }


def _text(node: Any, path: str) -> str:
    if not (text := (node.findtext(path) or "").strip()):
        raise ValueError(f"an object has no {path}")
    return str(text)
