"""The passes of `largemargin.ops.softmax.op` on NVIDIA GPUs.

PyTorch's kernels would need three more passes to be safe for slices that are all -inf.
"""

import math
from typing import Any

import torch
from torch import Tensor

from largemargin.ops.gpu import next_power_of_2, on_device_of
from largemargin.ops.softmax import kernels

_TILE_ELEMENTS = 4096
_MIN_RUN = 32  # Adjacent positions in a tile, so that each load fills a cache line.


def softmax(x: Tensor, dim: int) -> Tensor:
    # As `torch.softmax` does under CUDA's autocast.
    dtype = torch.float32 if torch.is_autocast_enabled("cuda") else x.dtype
    probabilities = torch.empty_like(x, dtype=dtype)
    _launch(kernels.softmax_kernel, dim, x, probabilities)
    return probabilities


def mended_softmax(x: Tensor, dim: int) -> Tensor:
    """PyTorch's softmax and its backward pass, with one more launch. ``x`` is contiguous."""
    probabilities = x.softmax(dim)
    _launch(kernels.mend_kernel, dim, x, probabilities.detach())
    return probabilities


def softmax_backward(p: Tensor, grad: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(p, dtype=dtype)
    _launch(kernels.softmax_backward_kernel, dim, p, grad.contiguous(), out)
    return out


def surprise(x: Tensor, index: Tensor, dim: int) -> tuple[Tensor, ...]:
    peaks, totals = (x.new_empty(index.shape, dtype=torch.float32) for _ in range(2))
    _launch(kernels.normalizer_kernel, dim, x, peaks, totals)
    # A total is at least 1, unless the whole slice is -inf.
    return (peaks - x.gather(dim, index)).add_(totals.clamp_min(1).log_()), peaks, totals


def surprise_backward(
    x: Tensor, index: Tensor, grad: Tensor, dim: int, peaks: Tensor, totals: Tensor
) -> Tensor:
    out = torch.empty_like(x)
    by_position = (index.contiguous(), peaks, totals, grad.contiguous())
    _launch(kernels.surprise_backward_kernel, dim, x, *by_position, out)
    return out


def _launch(kernel: Any, dim: int, x: Tensor, *others: Tensor) -> None:
    num_classes, inner = x.shape[dim], math.prod(x.shape[dim + 1 :])
    count = x.numel() // num_classes
    run = min(next_power_of_2(inner), _MIN_RUN)
    block_c = min(next_power_of_2(num_classes), _TILE_ELEMENTS // run)
    block_p = _TILE_ELEMENTS // block_c
    with on_device_of(x):
        kernel[(-(-count // block_p),)](
            x, *others, count, num_classes, inner, block_p, block_c, num_warps=8
        )
