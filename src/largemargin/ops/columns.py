"""Reductions down the columns of a matrix, which PyTorch's CPU kernels leave slow.

They share the columns among threads, so each reads what the others have just written, and `amax`
takes the columns beyond a multiple of its vectors one value at a time. Here threads share the rows.
"""

import torch
from torch import Tensor

_PIECES = 8
_FOLD = 8  # Rows laid side by side, so that few columns are left over.
_FEW_VALUES, _FEW_ROWS = 2**15, 256


def column_max(values: Tensor) -> Tensor:
    """Return ``values.amax(0)``."""
    if (parts := _split(values, _PIECES * _FOLD)) is None:
        return values.amax(0)
    columns = values.shape[1]
    folded = parts[0].view(_PIECES, -1, _FOLD * columns).amax(1).view(-1, columns)
    return (torch.cat([folded, parts[1]]) if len(parts[1]) else folded).amax(0)


def column_sum(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``values.sum(0)`` in a dtype that is at least as wide."""
    if (parts := _split(values, _PIECES)) is None:
        return values.sum(0).to(dtype)
    pieces = parts[0].view(_PIECES, -1, values.shape[1]).sum(1)
    return (torch.cat([pieces, parts[1]]) if len(parts[1]) else pieces).sum(0, dtype=dtype)


def _split(values: Tensor, unit: int) -> tuple[Tensor, Tensor] | None:
    """Return the rows that make up whole units and the rest, or None if that would not pay."""
    if values.numel() < _FEW_VALUES or not (values.is_cpu and values.is_contiguous()):
        return None
    if (count := len(values)) < _FEW_ROWS:
        return None
    return values[: count - count % unit], values[count - count % unit :]
