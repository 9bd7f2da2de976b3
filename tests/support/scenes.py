"""Random pictures whose labels can be checked against their pixels."""

import torch
from pycocotools import mask as coco_mask

from detlib.structures import BoxList, Keypoints, SegmentationMask

CORNERS = ("top left", "top right", "bottom left", "bottom right")


def scene(rng):
    """A rectangle in each colour channel, with a keypoint near each of its corners."""
    width, height = rng.randint(60, 200), rng.randint(60, 200)
    image, boxes, masks, points = torch.zeros(3, height, width, dtype=torch.uint8), [], [], []
    for channel in range(3):
        w, h = rng.randint(24, width // 2), rng.randint(24, height // 2)
        x, y = rng.randint(0, width - w), rng.randint(0, height - h)
        image[channel, y : y + h, x : x + w] = 255
        rle = coco_mask.encode((image[channel] // 255).numpy().copy("F"))
        boxes.append([x, y, w, h])
        masks.append(rng.choice([[[x, y, x + w, y, x + w, y + h, x, y + h]], rle]))
        points.append([[x + u * w, y + v * h, 2] for v in (0.25, 0.75) for u in (0.25, 0.75)])
    target = BoxList(boxes, (width, height), "xywh").convert("xyxy")
    target.add_field("labels", torch.arange(3))
    target.add_field("masks", SegmentationMask(masks, target.size))
    target.add_field("keypoints", Keypoints(points, target.size, CORNERS))
    return image, target


def extent(mask):
    rows, columns = mask.nonzero().T
    return torch.stack([columns.min(), rows.min(), columns.max(), rows.max()]).float()
