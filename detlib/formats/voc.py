"""A Pascal VOC folder, read into COCO's form."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from detlib.errors import DetlibError, bullets
from detlib.formats.annotations import Annotations
from detlib.formats.names import class_name

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


def read_voc(folder: Path, split: str | None) -> Annotations:
    """The images in `ImageSets/Main/<split>.txt`, or all. Difficult objects become crowds."""
    if split is None:
        names = sorted(file.stem for file in (folder / "Annotations").glob("[!.]*.xml"))
    else:
        lines = (folder / "ImageSets" / "Main" / f"{split}.txt").read_text("utf-8-sig").splitlines()
        names = list(dict.fromkeys(line.strip() for line in lines if line.strip()))
    files = {
        file.stem: file.name for file in sorted((folder / "JPEGImages").glob("*.*"), reverse=True)
    }
    images: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    problems = []
    for name in names:
        path = folder / "Annotations" / f"{name}.xml"
        try:
            root = ElementTree.parse(path).getroot()
            size = {side: root.findtext(f"size/{side}") for side in ("width", "height")}
            images.append({"id": name, "file_name": files.get(name, f"{name}.jpg"), **size})
            for number, node in enumerate(root.findall("object"), 1):
                x1, y1, x2, y2 = (
                    float(_text(node, f"bndbox/{k}")) for k in ("xmin", "ymin", "xmax", "ymax")
                )
                objects.append(
                    {
                        "id": number,
                        "image_id": name,
                        "category_id": class_name(_text(node, "name")),
                        "bbox": [x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1],  # from 1, inclusive
                        "iscrowd": (node.findtext("difficult") or "").strip() == "1",
                    }
                )
        except (OSError, ValueError, ElementTree.ParseError) as error:
            problems.append(f"{path}: {error}")
    if problems:
        raise DetlibError(f"Some annotations of {folder} cannot be read:{bullets(problems)}")

    found = {row["category_id"] for row in objects}
    standard = {name.lower() for name in found} <= set(CLASSES)
    classes = list(CLASSES if standard else sorted(found))
    for row in objects:
        row["category_id"] = (
            classes.index(row["category_id"].lower() if standard else row["category_id"]) + 1
        )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return Annotations({"images": images, "annotations": objects, "categories": categories}, folder)


def _text(node: ElementTree.Element, path: str) -> str:
    if not (text := (node.findtext(path) or "").strip()):
        raise ValueError(f"an object has no {path}")
    return text
