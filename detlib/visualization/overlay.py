"""Pictures of detections and labels."""

import colorsys
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from detlib.structures import BoxList
from detlib.visualization.captions import legible


def _colour(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.8, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw(
    image: Image.Image,
    boxes: BoxList,
    captions: Sequence[str],
    patches: Iterable[tuple[Tensor, int, int]] = (),
) -> Image.Image:
    """A copy of `image` with the boxes, their captions, and masks given as patch, left and top."""
    picture = image.convert("RGB")
    colours = [_colour(label) for label in boxes.get_field("labels").tolist()]
    for colour, (patch, left, top) in zip(colours, patches, strict=False):
        if patch.numel():
            picture.paste(colour, (left, top), Image.fromarray(patch.numpy() * np.uint8(115)))
    line = max(1, round(max(picture.size) / 400))
    canvas = ImageDraw.Draw(picture)
    corners = boxes.convert("xyxy").bbox.tolist()
    for colour, caption, (x1, y1, x2, y2) in zip(colours, captions, corners, strict=True):
        canvas.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
        caption, font = legible(caption, 8 + 3 * line)
        _, _, width, height = canvas.textbbox((0, 0), caption, font)
        x, y = max(0, min(x1, picture.width - width - 2)), max(0, y1 - height - 1)
        canvas.rectangle((x, y, x + width + 2, y + height), fill=colour)
        canvas.text((x + 1, y), caption, "black", font)
    if boxes.has_field("keypoints"):
        for colour, points in zip(
            colours, boxes.get_field("keypoints").keypoints.tolist(), strict=True
        ):
            for x, y, _ in filter(lambda point: point[2] > 0, points):
                canvas.ellipse(
                    (x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), colour, "black"
                )
    return picture
