"""Adding up rows that share an index, without making a GPU wait to learn which do."""

import torch
from torch import Tensor


def total_by_index(index: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the total of each distinct index among rows of zeros, and where each row's lies."""
    slots = torch.searchsorted(index.sort().values, index)
    return torch.zeros_like(rows).index_add_(0, slots, rows), slots


def add_rows_(target: Tensor, index: Tensor, rows: Tensor) -> None:
    """``target.index_add_(0, index, rows)``, where the target may be of a narrower dtype."""
    if target.dtype == rows.dtype:
        target.index_add_(0, index, rows)
        return
    # In half precision a sum of many small terms stalls, so total each index's rows first.
    totals, slots = total_by_index(index, rows)
    target[index] = (target[index] + totals[slots]).to(target.dtype)
