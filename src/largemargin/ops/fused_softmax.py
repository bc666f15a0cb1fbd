"""Softmax and its cross-entropy along any axis: the choice of passes, and their autograd."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from largemargin._checks import is_recording
from largemargin.ops import cpu_softmax
from largemargin.ops.plain_softmax import plain_softmax, plain_surprise
from largemargin.ops.rivals import suits_triton
from largemargin.ops.second_derivatives import grads_by_autograd

# From this size on, the C library maps fresh pages for every tensor.
_LARGE_CPU_ELEMENTS = 2**23


def probabilities(x: Tensor, dim: int) -> Tensor:
    if (passes := _passes_for(x)) is None:
        return plain_softmax(x, dim)
    axis = _axis_in_memory(x, dim)
    return _Softmax.apply(x.movedim(dim, axis).contiguous(), axis, passes).movedim(axis, dim)


def surprise(x: Tensor, labels: Tensor, dim: int) -> Tensor:
    """Return ``-log softmax`` at the labels, which are shaped like ``x`` without ``dim``."""
    if (passes := _passes_for(x)) is None:
        return plain_surprise(x, labels.unsqueeze(dim), dim).squeeze(dim)
    axis = _axis_in_memory(x, dim)
    ordered = x.movedim(dim, axis).contiguous()
    return _Surprise.apply(ordered, labels.unsqueeze(axis), axis, passes).squeeze(axis)


def _passes_for(x: Tensor) -> ModuleType | None:
    if is_recording() or x.numel() == 0:
        return None
    if suits_triton(x):
        return import_module("largemargin.ops.tiled_softmax")
    large = x.is_cpu and x.itemsize >= 4 and x.numel() >= _LARGE_CPU_ELEMENTS
    return cpu_softmax if large else None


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
