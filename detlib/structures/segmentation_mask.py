"""One image's ground-truth masks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detlib.errors import DetlibError
from detlib.ops import force_kernels, rasterize
from detlib.structures.bounding_box import flip_axis
from detlib.structures.conventions import UPSTREAM, Conventions
from detlib.structures.outlines import Edges, outline


class SegmentationMask:
    """The masks of N objects on an image of `size` (width, height).

    Each instance is a list of flat polygons, a COCO RLE dict or an H x W bitmap, in any mix and
    whatever `mode` says. All are kept as outlines, so transforms lose nothing and no object costs
    a bitmap: `edges[ranges[i, 0] : ranges[i, 1]]` are object i's.
    """

    conventions: Conventions = UPSTREAM

    def __init__(self, instances: Any, size: Sequence[int], mode: str = "poly") -> None:
        if mode not in ("poly", "mask"):
            raise DetlibError(f"A SegmentationMask's mode is 'poly' or 'mask', not {mode!r}.")
        if isinstance(instances, Tensor):
            instances = instances.cpu().numpy()
        if isinstance(instances, np.ndarray) and instances.ndim == 2:
            instances = instances[None]
        self.size, self.mode = (size[0], size[1]), mode
        self._fill([outline(instance) for instance in instances])

    @classmethod
    def from_outlines(cls, outlines: Sequence[Edges], size: Sequence[int]) -> "SegmentationMask":
        masks = cls([], size)
        masks._fill(outlines)
        return masks

    def outlines(self) -> list[Edges]:
        """Each object's edges, as `from_outlines` takes them."""
        return [self.edges[start:end].numpy() for start, end in self.ranges.tolist()]

    def resize(self, size: Sequence[int]) -> "SegmentationMask":
        ratios = [size[0] / self.size[0], size[1] / self.size[1]]
        return self._derive(self.edges * self.edges.new_tensor([*ratios, *ratios, 1]), size)

    def transpose(self, method: int) -> "SegmentationMask":
        """The flip is exact, except that upstream makes a polygon's x width - 1 - x."""
        axis, edges = flip_axis(method), self.edges.clone()
        slip = 0 if self.conventions.continuous else self._in_polygon
        edges[:, axis:4:2] = self.size[axis] - edges[:, axis:4:2] - slip
        return self._derive(edges, self.size)

    def crop(self, box: Sequence[float]) -> "SegmentationMask":
        left, top, right, bottom = (float(side) for side in box)
        edges = self.edges - self.edges.new_tensor([left, top, left, top, 0])
        return self._derive(edges, (right - left, bottom - top))

    def convert(self, mode: str) -> "SegmentationMask":
        return self._derive(self.edges, self.size, mode=mode)

    def to(self, *args: Any, **kwargs: Any) -> "SegmentationMask":
        """Masks stay on the CPU until they are packed into a batch."""
        return self

    def get_mask_tensor(self) -> Tensor:
        """Bitmaps, [N, H, W] uint8; [H, W] for a single object."""
        width, height = (round(side) for side in self.size)
        windows = torch.tensor([[0.0, 0.0, *self.size]]).expand(len(self), 4)
        with force_kernels(False):
            masks = rasterize(self.edges, self.ranges, windows, height, width)
        return masks.to(torch.uint8).squeeze(0)

    def __getitem__(self, item: Any) -> "SegmentationMask":
        ranges = self.ranges[item.cpu() if isinstance(item, Tensor) else item]
        return self._derive(self.edges, self.size, ranges.reshape(-1, 2))

    def __len__(self) -> int:
        return len(self.ranges)

    def __iter__(self) -> Iterator["SegmentationMask"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"SegmentationMask({len(self)} objects, size={self.size})"

    def _fill(self, outlines: Sequence[Edges]) -> None:
        ends = np.cumsum([0, *map(len, outlines)])
        self.edges = torch.from_numpy(np.concatenate([np.zeros((0, 5), np.float32), *outlines]))
        self.ranges = torch.from_numpy(np.stack([ends[:-1], ends[1:]], 1))
        # The edges of runs are all level.
        polygons = [(edges[:, 1] != edges[:, 3]).any() for edges in outlines]
        self._in_polygon = torch.from_numpy(np.repeat(polygons, np.diff(ends))).float()[:, None]

    def _derive(
        self, edges: Tensor, size: Sequence[Any], ranges: Tensor | None = None, mode: str = ""
    ) -> "SegmentationMask":
        derived = SegmentationMask([], size, mode or self.mode)
        derived.edges, derived.ranges = edges, self.ranges if ranges is None else ranges
        derived._in_polygon, derived.conventions = self._in_polygon, self.conventions
        return derived
