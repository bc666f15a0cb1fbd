"""Softmax and its cross-entropy by PyTorch's own kernels, made safe for slices of only -inf."""

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._torch import can_read
from largemargin.ops.precision import working_dtype


def plain_softmax(x: Tensor, dim: int) -> Tensor:
    if can_read(x):
        probabilities = x.softmax(dim)
        if not has_nan_slice(probabilities, dim):
            return probabilities
    empty = empty_slices(x, dim)
    return x.masked_fill(empty, 0).softmax(dim).masked_fill(empty, 0)


def plain_surprise(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """Return ``-log softmax`` at ``index``, which is shaped like ``x`` with one class."""
    dtype = working_dtype(x)
    if can_read(x):
        picked = F.log_softmax(x, dim, dtype=dtype).gather(dim, index)
        if not has_nan_slice(picked, dim):
            return -picked
    empty = empty_slices(x, dim)
    picked = F.log_softmax(x.masked_fill(empty, 0), dim, dtype=dtype).gather(dim, index)
    return -picked.masked_fill(empty, -torch.inf)


def has_nan_slice(result: Tensor, dim: int) -> bool:
    # PyTorch's kernels fill a slice that they fail on with NaN, so one value of each tells.
    return bool(result.detach().select(dim, 0).sum().isnan())


def empty_slices(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True) == -torch.inf
