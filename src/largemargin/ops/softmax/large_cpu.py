"""The passes of `largemargin.ops.softmax.op` for large CPU tensors.

They are PyTorch's kernels, writing into `large_empty`: most of PyTorch's own time is page faults.
"""

import torch
from torch import Tensor

from largemargin import _torch
from largemargin.ops.memory import large_empty
from largemargin.ops.softmax.plain import empty_slices, has_nan_slice


def softmax(x: Tensor, dim: int) -> Tensor:
    probabilities = torch.softmax(x, dim, out=_like(x))
    if has_nan_slice(probabilities, dim):
        probabilities.masked_fill_(empty_slices(x, dim), 0)
    return probabilities


def softmax_backward(p: Tensor, grad: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _torch.softmax_backward(grad, p, dim, dtype, _like(p))


def surprise(x: Tensor, index: Tensor, dim: int) -> tuple[Tensor, ...]:
    log_p = torch.log_softmax(x, dim, out=_like(x))
    if has_nan_slice(log_p, dim):
        empty = empty_slices(x, dim)
        log_p.masked_fill_(empty, -torch.inf)
    else:
        empty = torch.zeros_like(index, dtype=torch.bool)
    return -log_p.gather(dim, index), log_p, empty


def surprise_backward(
    x: Tensor, index: Tensor, grad: Tensor, dim: int, log_p: Tensor, empty: Tensor
) -> Tensor:
    out = torch.exp(log_p, out=_like(x)).mul_(grad)
    return out.scatter_add_(dim, index, grad.neg().masked_fill_(empty, 0))


def _like(x: Tensor) -> Tensor:
    return large_empty(x.shape, x.dtype, x.device)
