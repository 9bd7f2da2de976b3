"""Pictures of detections and labels."""

import colorsys
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from detlib.structures import BoxList
from detlib.structures.panoptic import Panoptic
from detlib.visualization.captions import legible

Colour = tuple[int, int, int]


def _colour(label: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.8, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def _line_width(size: tuple[int, int]) -> int:
    return max(1, round(max(size) / 400))


def _write(
    canvas: ImageDraw.ImageDraw,
    caption: str,
    colour: Colour,
    corner: tuple[float, float],
    size: tuple[int, int],
) -> None:
    """The caption stands above `corner`, as far as the picture has room."""
    caption, font = legible(caption, 8 + 3 * _line_width(size))
    _, _, width, height = canvas.textbbox((0, 0), caption, font)
    x, y = max(0, min(corner[0], size[0] - width - 2)), max(0, corner[1] - height - 1)
    canvas.rectangle((x, y, x + width + 2, y + height), fill=colour)
    canvas.text((x + 1, y), caption, "black", font)


def draw_stuff(image: Image.Image, merged: Panoptic) -> Image.Image:
    """A copy of `image` in which each segment of stuff is tinted and named."""
    picture, ids, captions = image.convert("RGB"), merged.ids.numpy(), []
    for segment in merged.segments:
        if not segment["isthing"]:
            inside, colour = ids == segment["id"], _colour(-segment["label"])
            picture.paste(colour, (0, 0), Image.fromarray(inside * np.uint8(80)))
            row = int(np.searchsorted(inside.sum(1).cumsum(), segment["area"] / 2))
            columns = np.flatnonzero(inside[row])
            captions.append((segment["class_name"], colour, (int(columns[len(columns) // 2]), row)))
    for name, colour, corner in captions:
        _write(ImageDraw.Draw(picture), name, colour, corner, picture.size)
    return picture


def draw(
    image: Image.Image,
    boxes: BoxList,
    captions: Sequence[str],
    patches: Iterable[tuple[Tensor, int, int]] = (),
    colours: Sequence[Colour] = (),
) -> Image.Image:
    """A copy of `image` with the boxes, their captions, and masks given as patch, left and top.

    Without `colours`, each class has its own.
    """
    picture = image.convert("RGB")
    colours = colours or [_colour(label) for label in boxes.get_field("labels").tolist()]
    for colour, (patch, left, top) in zip(colours, patches, strict=False):
        if patch.numel():
            picture.paste(colour, (left, top), Image.fromarray(patch.numpy() * np.uint8(115)))
    line = _line_width(picture.size)
    canvas = ImageDraw.Draw(picture)
    corners = boxes.convert("xyxy").bbox.tolist()
    for colour, caption, (x1, y1, x2, y2) in zip(colours, captions, corners, strict=True):
        canvas.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
        _write(canvas, caption, colour, (x1, y1), picture.size)
    if boxes.has_field("keypoints"):
        for colour, points in zip(
            colours, boxes.get_field("keypoints").keypoints.tolist(), strict=True
        ):
            for x, y, _ in filter(lambda point: point[2] > 0, points):
                canvas.ellipse(
                    (x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), colour, "black"
                )
    return picture
