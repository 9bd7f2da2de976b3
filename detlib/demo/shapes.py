"""A small generated dataset of discs, triangles and stars, in COCO's format."""

import io
import math
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from detlib.utils.outputs import Outputs

# Each shape's distances from its centre, at equal angles.
_SHAPES = {"disc": [1.0] * 24, "triangle": [1.0] * 3, "star": [1.0, 0.5] * 5}
_SIZES = ((128, 128), (160, 128), (128, 160))
_SUPERSAMPLING = 3


def write_shapes(folder: Path, split: str, count: int, seed: int) -> Path:
    """Write `count` images to `folder/split/` and their labels to the JSON file returned."""
    rng = random.Random(seed)
    names = [f"{image_id:04d}.png" for image_id in range(1, count + 1)]
    outputs = Outputs(folder)
    outputs.claim(dict.fromkeys([f"{split}.json", *(f"{split}/{x}" for x in names)], "shapes"))
    images: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    for image_id, name in enumerate(names, 1):
        picture, outlines = _scene(rng)
        encoded = io.BytesIO()
        picture.save(encoded, "PNG", compress_level=1)
        outputs.write(f"{split}/{name}", encoded.getvalue(), durable=False)
        images.append(
            {"id": image_id, "file_name": name, "width": picture.width, "height": picture.height}
        )
        for category, points in outlines:
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": image_id,
                    "category_id": category,
                    "bbox": [*points.min(0).tolist(), *np.ptp(points, axis=0).round(2).tolist()],
                    "segmentation": [points.ravel().tolist()],
                }
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(_SHAPES, 1)]
    contents = {"images": images, "annotations": objects, "categories": categories}
    outputs.write_json(f"{split}.json", contents)
    return folder / f"{split}.json"


def _scene(rng: random.Random) -> tuple[Image.Image, list[tuple[int, Any]]]:
    width, height = rng.choice(_SIZES)
    blotches = Image.frombytes("RGB", (4, 4), bytes(rng.randrange(110) for _ in range(48)))
    picture = blotches.resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    placed: list[tuple[float, float, float]] = []
    outlines = []
    for _ in range(rng.randint(2, 8)):
        radius = rng.uniform(13, 32)
        x, y = rng.uniform(radius, width - radius), rng.uniform(radius, height - radius)
        if any(math.hypot(x - ox, y - oy) < radius + other for ox, oy, other in placed):
            continue
        placed.append((x, y, radius))
        category, profile = rng.choice(list(enumerate(_SHAPES.values(), 1)))
        angles = rng.uniform(0, math.tau) + np.linspace(0, math.tau, len(profile), endpoint=False)
        spokes = np.stack([np.cos(angles), np.sin(angles)], 1) * np.array(profile)[:, None]
        points = (spokes * radius + (x, y)).round(2)
        colour = [rng.randint(190, 255), rng.randint(60, 255), rng.randint(60, 255)]
        rng.shuffle(colour)
        ImageDraw.Draw(picture).polygon((points * _SUPERSAMPLING).ravel().tolist(), tuple(colour))
        outlines.append((category, points))
    return picture.reduce(_SUPERSAMPLING), outlines
