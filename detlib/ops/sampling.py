"""Balanced random sampling into fixed slots."""

import torch
from torch import Tensor


def sample_balanced(
    positive: Tensor, negative: Tensor, size: int, positive_fraction: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw up to `size` candidates from each row of two disjoint [B, N] masks.

    Positives take at most their fraction, and negatives fill the rest as far as they exist.
    Returns three [B, min(size, N)] tensors: the candidates' indices, which slots hold a
    positive (they come first) and which hold anything.
    """
    slots = min(size, positive.size(1))
    most = min(int(size * positive_fraction), slots)
    keys = torch.rand(positive.shape, dtype=torch.float32, device=positive.device)
    positive_keys, positives = torch.where(positive, keys, -1.0).topk(most, dim=1)
    negative_keys, negatives = torch.where(negative, keys, -1.0).topk(slots, dim=1)
    num_positives = (positive_keys >= 0).sum(1, keepdim=True)
    num_negatives = (negative_keys >= 0).sum(1, keepdim=True)

    slot = torch.arange(slots, device=positive.device)[None]
    is_positive = slot < num_positives
    source = torch.where(is_positive, slot, most + slot - num_positives)
    index = torch.cat([positives, negatives], 1).gather(1, source)
    return index, is_positive, slot < num_positives + num_negatives
