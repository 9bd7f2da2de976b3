"""One small dataset, written in each format. Its outlines follow pixels, so that none loses any."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["cat", "no"]  # YAML would read the second as False.
SIZE = (80, 64)
# Each object is an L within its box: class, left, top, right and bottom.
OBJECTS = {
    "a": [(0, 4, 6, 30, 40), (1, 40, 10, 80, 64)],
    "b": [(1, 0, 0, 20, 24), (1, 30, 30, 50, 60), (0, 52, 2, 78, 22)],
    "empty": [],
}


def corners(x1, y1, x2, y2):
    x, y = (x1 + x2) // 2, (y1 + y2) // 2
    return [[x1, y1], [x, y1], [x, y], [x2, y], [x2, y2], [x1, y2]]


def bitmap(x1, y1, x2, y2):
    mask = np.zeros(SIZE[::-1], bool)
    mask[y1:y2, x1:x2] = True
    mask[y1 : (y1 + y2) // 2, (x1 + x2) // 2 :] = False
    return mask


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_images(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in OBJECTS:
        seed = list(f"{Path(folder).as_posix()}/{name}".encode())
        pixels = np.random.default_rng(seed).integers(0, 255, (*SIZE[::-1], 3), np.uint8)
        Image.fromarray(pixels).save(Path(folder, f"{name}.jpg"))


def write_coco(folder, lvis=False):
    write_images(folder)
    images = [{"id": n, "file_name": f"{name}.jpg"} for n, name in enumerate(OBJECTS)]
    for image in images if lvis else ():
        name = image.pop("file_name")
        image["coco_url"] = f"http://example.org/{Path(folder).name}/{name}"
        image |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    objects = [
        {
            "image_id": image,
            "category_id": label + 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "segmentation": [np.ravel(corners(x1, y1, x2, y2)).tolist()],
        }
        for image, rows in enumerate(OBJECTS.values())
        for label, x1, y1, x2, y2 in rows
    ]
    categories = [
        {"id": n + 1, "name": name, "frequency": "rf"[n]} for n, name in enumerate(CLASSES)
    ]
    contents = {"images": images, "annotations": objects, "categories": categories}
    put(Path(folder, "_annotations.coco.json"), json.dumps(contents))


def write_yolo_labels(folder, boxes=False):
    for name, rows in OBJECTS.items():
        lines = []
        for label, x1, y1, x2, y2 in rows:
            box = [[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]]
            values = np.array(box if boxes else corners(x1, y1, x2, y2)) / SIZE
            lines.append(" ".join(map(str, [label, *values.ravel().tolist()])) + "\n")
        put(Path(folder, f"{name}.txt"), "".join(lines))


def write_yolo(folder, boxes=False):
    write_images(Path(folder, "images"))
    write_yolo_labels(Path(folder, "labels"), boxes)
    put(Path(folder, "data.yaml"), f"train: images\nnames: [{', '.join(CLASSES)}]\n")


def write_darknet(folder):
    write_images(Path(folder, "obj_train_data"))
    write_yolo_labels(Path(folder, "obj_train_data"))
    put(Path(folder, "obj.names"), "\n".join(CLASSES))


def write_labelme(folder):
    write_images(folder)
    for name, rows in OBJECTS.items():
        shapes = [{"label": CLASSES[label], "points": corners(*box)} for label, *box in rows]
        contents = {"shapes": shapes, "imagePath": f"{name}.jpg", "imageData": None}
        contents |= {"imageWidth": SIZE[0], "imageHeight": SIZE[1]}
        put(Path(folder, f"{name}.json"), json.dumps(contents, indent=1))


def write_masks(folder):
    write_images(Path(folder, "images"))
    put(Path(folder, "classes.txt"), "\n".join(CLASSES))
    for name, rows in OBJECTS.items():
        maps = {kind: np.zeros(SIZE[::-1], np.uint8) for kind in ("masks", "classes")}
        for number, (label, *box) in enumerate(rows, 1):
            maps["masks"][bitmap(*box)], maps["classes"][bitmap(*box)] = number, label + 1
        for kind, values in maps.items():
            Path(folder, kind).mkdir(exist_ok=True)
            Image.fromarray(values).save(Path(folder, kind, f"{name}.png"))


WRITERS = {
    "coco": write_coco,
    "lvis": lambda folder: write_coco(folder, lvis=True),
    "yolo": write_yolo,
    "yolo boxes": lambda folder: write_yolo(folder, boxes=True),
    "darknet": write_darknet,
    "labelme": write_labelme,
    "masks": write_masks,
}
