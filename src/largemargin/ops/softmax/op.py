"""Softmax and its cross-entropy along any axis: the choice of passes, and their autograd."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from largemargin._torch import is_traced
from largemargin.ops.gpu import suits_triton
from largemargin.ops.second_derivatives import grads_by_autograd
from largemargin.ops.softmax import large_cpu
from largemargin.ops.softmax.plain import plain_softmax, plain_surprise

# From this size on, the C library maps fresh pages for every tensor.
_LARGE_CPU_ELEMENTS = 2**23
# Where our kernels beat PyTorch's on an H100 by more than an autograd.Function costs: the fewest
# classes and elements, along the last axis and along another.
_LONG_ROWS = (2**15, 2**26)
_STRIDED_ROWS = (2**8, 2**24)


def probabilities(x: Tensor, dim: int) -> Tensor:
    if (passes := _passes_for(x)) is None:
        return plain_softmax(x, dim)
    axis = _axis_in_memory(x, dim)
    ordered = (x if axis == dim else x.movedim(dim, axis)).contiguous()
    classes, elements = _LONG_ROWS if axis == x.ndim - 1 else _STRIDED_ROWS
    if passes is large_cpu or (x.shape[dim] >= classes and x.numel() >= elements):
        result = _Softmax.apply(ordered, axis, passes)
    else:
        result = passes.mended_softmax(ordered, axis)
    return result if axis == dim else result.movedim(axis, dim)


def surprise(x: Tensor, labels: Tensor, dim: int) -> Tensor:
    """Return ``-log softmax`` at the labels, which are shaped like ``x`` without ``dim``."""
    if (passes := _passes_for(x)) is None:
        return plain_surprise(x, labels.unsqueeze(dim), dim).squeeze(dim)
    axis = _axis_in_memory(x, dim)
    ordered = x.movedim(dim, axis).contiguous()
    return _Surprise.apply(ordered, labels.unsqueeze(axis), axis, passes).squeeze(axis)


def _passes_for(x: Tensor) -> ModuleType | None:
    if is_traced() or x.numel() == 0:
        return None
    if suits_triton(x):
        return _tiled()
    large = x.is_cpu and x.itemsize >= 4 and x.numel() >= _LARGE_CPU_ELEMENTS
    return large_cpu if large else None


@functools.cache
def _tiled() -> ModuleType:
    return import_module("largemargin.ops.softmax.tiled")


def _axis_in_memory(x: Tensor, dim: int) -> int:
    """Where to move ``dim`` so that a channels-last tensor is contiguous without a copy."""
    return x.ndim - 1 if x.stride(dim) == 1 else dim


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, passes: Any) -> Tensor:
        p = passes.softmax(x, dim)
        ctx.save_for_backward(p)
        ctx.dim, ctx.dtype, ctx.passes = dim, x.dtype, passes
        return p

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (p,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return p * (grad - (grad * p).sum(ctx.dim, keepdim=True)), None, None
        return ctx.passes.softmax_backward(p, grad, ctx.dim, ctx.dtype), None, None


class _Surprise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, dim: int, passes: Any) -> Tensor:
        losses, *kept = passes.surprise(x, index, dim)
        ctx.save_for_backward(x, index, *kept)
        ctx.dim, ctx.passes = dim, passes
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, index, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():
            (out,) = grads_by_autograd(lambda x: [plain_surprise(x, index, ctx.dim)], [x], [grad])
        else:
            out = ctx.passes.surprise_backward(x, index, grad, ctx.dim, *kept)
        return out, None, None, None
