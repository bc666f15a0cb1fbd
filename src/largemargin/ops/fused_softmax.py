"""Softmax and its cross-entropy on NVIDIA GPUs, along any axis of a contiguous tensor.

PyTorch's kernels would need three more passes to be safe for slices that are all -inf.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from largemargin.ops import softmax_kernels as kernels
from largemargin.ops.tiled import on_device_of

_TILE_ELEMENTS = 4096
_MIN_RUN = 32  # Adjacent positions in a tile, so that each load fills a cache line.


class FusedSoftmax(torch.autograd.Function):
    """``apply(x, dim, dtype)`` returns the probabilities in ``dtype``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        probabilities = torch.empty_like(x, dtype=dtype)
        _launch(kernels.softmax_kernel, dim, x, probabilities)
        ctx.save_for_backward(probabilities)
        ctx.dim, ctx.dtype = dim, x.dtype
        return probabilities

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (p,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return p * (grad - (grad * p).sum(ctx.dim, keepdim=True)), None, None
        out = torch.empty_like(p, dtype=ctx.dtype)
        _launch(kernels.softmax_backward_kernel, ctx.dim, p, grad.contiguous(), out)
        return out, None, None


class FusedSurprise(torch.autograd.Function):
    """``apply(x, index, dim, plain)`` returns ``-log softmax`` at ``index``, in float32.

    ``plain(x, index, dim)`` is the same in PyTorch ops, for second derivatives.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, dim: int, plain: Callable[..., Tensor]
    ) -> Tensor:
        peaks, totals = (x.new_empty(index.shape, dtype=torch.float32) for _ in range(2))
        _launch(kernels.normalizer_kernel, dim, x, peaks, totals)
        ctx.save_for_backward(x, index, peaks, totals)
        ctx.dim, ctx.plain = dim, plain
        # A total is at least 1, unless the whole slice is -inf.
        return (peaks - x.gather(dim, index)).add_(totals.clamp_min(1).log_())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, index, peaks, totals = ctx.saved_tensors
        if torch.is_grad_enabled():
            (out,) = torch.autograd.grad(ctx.plain(x, index, ctx.dim), x, grad, create_graph=True)
        else:
            out = torch.empty_like(x)
            by_position = (index.contiguous(), peaks, totals, grad.contiguous())
            _launch(kernels.surprise_backward_kernel, ctx.dim, x, *by_position, out)
        return out, None, None, None


def _launch(kernel: Any, dim: int, x: Tensor, *others: Tensor) -> None:
    num_classes, inner = x.shape[dim], math.prod(x.shape[dim + 1 :])
    count = x.numel() // num_classes
    run = min(triton.next_power_of_2(inner), _MIN_RUN)
    block_c = min(triton.next_power_of_2(num_classes), _TILE_ELEMENTS // run)
    block_p = _TILE_ELEMENTS // block_c
    with on_device_of(x):
        kernel[(triton.cdiv(count, block_p),)](
            x, *others, count, num_classes, inner, block_p, block_c, num_warps=8
        )
