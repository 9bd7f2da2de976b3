"""Cutting a large image into overlapping tiles, and joining what was found in them.

A box that reaches a seam may be only part of an object. If another tile sees all of that box, that
tile decides. What is left are objects that two tiles have both found, whole or in part. They are
the same object if their boxes agree within the pixels that both tiles see.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from detlib.errors import BadImage
from detlib.ops import to_continuous, to_inclusive
from detlib.structures import BoxList
from detlib.structures.boxlist_ops import cat_boxlist

OVERLAP = 0.25  # Neighbours share at least so much of a tile.
MAX_TILES = 20_000
_SEAM = 0.02  # A box that ends within this share of a tile from a seam has reached it.
_SAME_IOU = 0.5

Window = tuple[int, int, int, int]  # Left, top, right and bottom.


class Tiling:
    """The tiles of an image of `size` (width, height). They have one shape, and so batch well."""

    def __init__(self, size: tuple[int, int], tile: int, name: str) -> None:
        self.size, self._margin = size, _SEAM * tile
        self._spans = columns, rows = [_spans(side, tile) for side in size]
        if len(columns) * len(rows) > MAX_TILES:
            raise BadImage(
                name,
                f"is {size[0]}x{size[1]}, which is more than the limit of {MAX_TILES:,} tiles of "
                f"{tile} pixels. Choose larger tiles",
            )
        self.windows: list[Window] = [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns]

    def join(self, parts: Sequence[BoxList]) -> BoxList:
        """`parts` are each tile's detections, in its own pixels."""
        if len(parts) == 1:
            return parts[0]
        placed = list(map(self._placed, parts, self.windows))
        kept = [
            part[~self._is_seen_better(part, window)]
            for part, window in zip(placed, self.windows, strict=True)
        ]
        found = cat_boxlist(kept)
        found.image_fields = {}  # They describe one tile each.
        counts = torch.tensor([len(part) for part in kept])
        tiles = torch.arange(len(kept)).repeat_interleave(counts)
        boxes, scores = to_continuous(found.bbox), found.get_field("scores").tolist()
        cut = self._reaches_seam(boxes, torch.tensor(self.windows)[tiles]).any(1).tolist()

        chosen = []
        for group in _groups(list(self._links(found, counts)), tiles.tolist(), scores):
            leader = max(group, key=lambda row: (not cut[row], scores[row]))
            if cut[leader] and len(group) > 1:
                _unite(found, group, leader)
            chosen.append(leader)
        return found[torch.tensor(sorted(chosen), dtype=torch.int64)]

    def _placed(self, part: BoxList, window: Window) -> BoxList:
        """The same detections in the whole image's pixels."""
        left, top = window[:2]
        return part.crop((-left, -top, self.size[0] - left, self.size[1] - top))

    def _reaches_seam(self, boxes: Tensor, windows: Tensor) -> Tensor:
        """[N, 2], across and down. The image's own border is no seam."""
        firsts, lasts = windows[..., :2], windows[..., 2:]
        before = (boxes[:, :2] < firsts + self._margin) & (firsts > 0)
        after = (boxes[:, 2:] > lasts - self._margin) & (lasts < torch.tensor(self.size))
        return before | after

    def _is_seen_better(self, part: BoxList, window: Window) -> Tensor:
        """Whether a box reaches a seam that another column, or another row, has no need of."""
        boxes = to_continuous(part.bbox)
        cut = self._reaches_seam(boxes, torch.tensor(window))
        result = torch.zeros(len(part), dtype=torch.bool)
        for axis, spans in enumerate(self._spans):
            others = torch.tensor(spans).repeat_interleave(2, 1)[:, None]
            result |= cut[:, axis] & ~self._reaches_seam(boxes, others)[..., axis].all(0)
        return result

    def _links(self, found: BoxList, counts: Tensor) -> Iterator[tuple[float, int, int, bool]]:
        """Pairs of rows that seem to be one object: how surely, and whether the boxes are alike."""
        boxes, windows = to_continuous(found.bbox), torch.tensor(self.windows).float()
        labels, scores = found.get_field("labels"), found.get_field("scores")
        rows = torch.arange(len(found)).split(counts.tolist())
        for first, second in self._neighbours():
            own, other = rows[first], rows[second]
            if not len(own) or not len(other):
                continue
            low = torch.maximum(windows[first, :2], windows[second, :2]).repeat(2)
            high = torch.minimum(windows[first, 2:], windows[second, 2:]).repeat(2)
            ious = box_iou(boxes[own].clamp(low, high), boxes[other].clamp(low, high))
            agree = (ious >= _SAME_IOU) & (labels[own, None] == labels[other])
            across, down = agree.nonzero(as_tuple=True)
            sure = ious[across, down] * torch.minimum(scores[own[across]], scores[other[down]])
            alike = box_iou(boxes[own], boxes[other])[across, down] >= _SAME_IOU
            yield from zip(
                *(x.tolist() for x in (sure, own[across], other[down], alike)), strict=True
            )

    def _neighbours(self) -> Iterator[tuple[int, int]]:
        """The pairs of tiles that overlap. No tile reaches past the next but one."""
        columns, rows = map(len, self._spans)
        for first, window in enumerate(self.windows):
            row, column = divmod(first, columns)
            for down in range(row, min(rows, row + 3)):
                for across in range(max(0, column - 2), min(columns, column + 3)):
                    second = down * columns + across
                    left, top, right, _ = self.windows[second]
                    if (
                        second > first
                        and left < window[2]
                        and right > window[0]
                        and top < window[3]
                    ):
                        yield first, second


def _spans(side: int, tile: int) -> list[tuple[int, int]]:
    if side <= tile:
        return [(0, side)]
    count = math.ceil((side - tile) / (tile * (1 - OVERLAP))) + 1
    return [
        (start, start + tile)
        for start in np.linspace(0, side - tile, count).round().astype(int).tolist()
    ]


def _groups(
    links: list[tuple[float, int, int, bool]], tiles: list[int], scores: list[float]
) -> list[list[int]]:
    """The rows of each object. What one tile has told apart stays apart."""
    group_of = [[row] for row in range(len(tiles))]
    duplicates = []
    for _, first, second, alike in sorted(links, reverse=True):
        own, other = group_of[first], group_of[second]
        if own is other:
            continue
        if {tiles[row] for row in own}.isdisjoint(tiles[row] for row in other):
            own += other
            for row in other:
                group_of[row] = own
        elif alike:
            duplicates.append((first, second))
    groups = {group[0]: group for group in group_of}
    for pair in duplicates:
        weaker = min((group_of[row] for row in pair), key=lambda x: max(scores[row] for row in x))
        groups.pop(weaker[0], None)
    return list(groups.values())


def _unite(found: BoxList, group: list[int], leader: int) -> None:
    """Make the leader's row the whole of an object that no tile saw whole."""
    boxes = to_continuous(found.bbox[group])
    whole = torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)])
    if found.has_field("mask"):
        masks = found.get_field("mask")
        # Each row of `maps` takes the whole box, from -1 to 1, to its place in one part's box.
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3)
        shifts = (whole[:2] + whole[2:] - boxes[:, :2] - boxes[:, 2:]) / sides
        maps = torch.cat([torch.diag_embed((whole[2:] - whole[:2]) / sides), shifts[..., None]], 2)
        grid = F.affine_grid(maps, list(masks[group].shape), align_corners=False)
        masks[leader] = F.grid_sample(masks[group].float(), grid, align_corners=False).amax(0)
    if found.has_field("keypoints"):
        points = found.get_field("keypoints")
        logits = points.get_field("logits")
        surest, each = torch.tensor(group)[logits[group].argmax(0)], torch.arange(logits.size(1))
        points.keypoints[leader], logits[leader] = (
            points.keypoints[surest, each],
            logits[surest, each],
        )
    found.bbox[leader] = to_inclusive(whole)
