"""Working with padded tensors without asking the device how full they are."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel, use_tuned


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick `index` [B, K] from each row of `values`, [B, N] or [B, N, C]."""
    if values.dim() == 3:
        index = index[:, :, None].expand(-1, -1, values.size(2))
    return values.gather(1, index)


def top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best `count` of each row and their indices; a shorter row is padded with -inf."""
    if use_tuned(scores) and scores.is_cpu and scores.size(1) >= 256 * count:
        return _top_of_many(scores, count)
    best, index = scores.topk(min(count, scores.size(1)), dim=1)
    if use_kernel(scores) and best.size(1) == count:  # An export keeps both cases in one.
        return best, index
    missing = [0, count - best.size(1)]
    return F.pad(best, missing, value=float("-inf")), F.pad(index, missing)


def _top_of_many(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A CPU takes maxima far faster than `topk`, so each row is first cut into small groups.

    The best scores can only lie in the `count` groups with the best maxima, or in the few that are
    left over from the groups.
    """
    batch, length = scores.shape
    members = 32
    groups = length // members
    maxima = scores[:, : members * groups].reshape(batch, members, groups).amax(1)
    chosen = maxima.topk(count, dim=1, sorted=False)[1]
    grouped = chosen[:, None] + groups * torch.arange(members, device=scores.device)[:, None]
    left_over = torch.arange(members * groups, length, device=scores.device)
    candidates = torch.cat([grouped.flatten(1), left_over.expand(batch, -1)], 1)
    best, places = take(scores, candidates).topk(count, dim=1)
    return best, take(candidates, places)


def valid_rows(valid: Tensor, size: int | None = None) -> Tensor:
    """Indices into a flat mask that cover all its true entries.

    With `size`, which must be at least their number, that many indices: false entries fill
    the rest. Without it, every index where shapes must be static, else only the true ones.
    """
    if size is not None and size < valid.size(0):
        return torch.sort((~valid).to(torch.uint8), stable=True)[1][:size]
    if size is not None or use_kernel(valid):
        return torch.arange(valid.size(0), device=valid.device)
    return torch.nonzero(valid)[:, 0]


def rows_for(count: Tensor) -> int:
    """Read a count from the device, as a `size` for `valid_rows`.

    On the kernel path it is rounded up, because cuDNN plans anew for every size it meets.
    """
    step = 64 if use_kernel(count) else 1
    return max(1, (int(count) + step - 1) // step) * step


def pick_rows(values: Tensor, rows: Tensor) -> Tensor:
    """The `rows` that `valid_rows` gave. If those are all of them, they are in order."""
    if use_kernel(rows) and rows.size(0) == values.size(0):
        return values
    return values.index_select(0, rows)


def scatter_rows(values: Tensor, rows: Tensor, total: int) -> Tensor:
    """Undo `valid_rows`: `total` rows, zero except at `rows`."""
    if use_kernel(rows) and rows.size(0) == total:
        return values
    return values.new_zeros([total] + list(values.shape[1:])).index_copy(0, rows, values)


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0.0).sum()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the `values` where `mask`, of the same shape, is true; 0 if it never is."""
    return masked_sum(values, mask) / mask.sum().clamp(min=1)
