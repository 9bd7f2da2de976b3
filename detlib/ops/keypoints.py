"""Between keypoints and heatmaps. A box spans x1 to x2 here, with no +1."""

import torch
from torch import Tensor
from torch.nn import functional as F


def keypoint_cells(keypoints: Tensor, boxes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For [N, K, 3] keypoints: each one's flat cell in its box's heatmap, and if it has one."""
    points, first, last = keypoints[..., :2], boxes[:, None, :2], boxes[:, None, 2:]
    cells = torch.where(
        points == last, size - 1.0, torch.floor((points - first) * (size / (last - first)))
    )
    valid = ((cells >= 0) & (cells < size)).all(2) & (keypoints[..., 2] > 0)
    return torch.where(valid, cells[..., 1] * size + cells[..., 0], 0.0).long(), valid


def scale_keypoints(keypoints: Tensor, ratios: Tensor, shift: float) -> Tensor:
    """[..., K, 3] by [..., 2] `ratios`, about a point `shift` before 0. Absent ones stay zero."""
    ratios = F.pad(ratios, [0, 1], value=1.0)
    return keypoints * ratios + (keypoints[..., 2:] != 0) * (shift * (ratios - 1))


def heatmap_peaks(heatmaps: Tensor, boxes: Tensor) -> Tensor:
    """[N, K, 3]: x, y and logit of each peak of [N, K, S, S], resized bicubically to its box.

    Resizing would give every box its own shape. Instead the resized map is read at up to 112
    pixels a side, which is all of them for a small box, and then more closely around the best.
    """
    heatmaps, (count, keypoints, height, width) = heatmaps.float(), heatmaps.shape
    sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    pixels = sides.ceil()[:, None]
    step = (pixels / 112).clamp(min=1)
    grid = torch.floor(torch.arange(112, device=boxes.device)[:, None] * step)
    best, logits = _best_of(heatmaps, grid, pixels)

    heatmaps = heatmaps.reshape(count * keypoints, 1, height, width)
    pixels, step = (x.expand(-1, keypoints, -1).reshape(-1, 1, 2) for x in (pixels, step))
    for _ in range(2):
        step = (step / 8).ceil()
        grid = best.reshape(-1, 1, 2) + torch.arange(-8, 9, device=boxes.device)[:, None] * step
        best, logits = _best_of(heatmaps, grid, pixels)
    shares = ((best + 0.5) / pixels).reshape(count, keypoints, 2)
    points = shares * sides[:, None] + boxes[:, None, :2]
    return torch.cat([points, logits.reshape(count, keypoints, 1)], 2)


def _best_of(heatmaps: Tensor, grid: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Among the pixels at all crossings of `grid` [N, G, 2], each channel's best, and its value."""
    side = grid.size(1)
    grid = torch.minimum(grid.clamp(min=0), pixels - 1)
    scaled = (grid + 0.5) / pixels * 2 - 1
    x, y = scaled[:, None, :, 0].expand(-1, side, -1), scaled[:, :, None, 1].expand(-1, -1, side)
    values = F.grid_sample(heatmaps, torch.stack([x, y], 3), "bicubic", "border", False)
    logits, index = values.flatten(2).max(2)
    row = torch.div(index, side, rounding_mode="trunc")
    return grid.gather(1, torch.stack([index - row * side, row], 2)), logits
