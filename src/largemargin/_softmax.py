"""The softmax layer and its cross-entropy, along any axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin import _checks
from largemargin._batch import read_labels
from largemargin.ops.rivals import suits_triton
from largemargin.ops.spec import without_autocast, working_dtype


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Return ``exp(x) / exp(x).sum(dim)``, safe for large and ``-inf`` inputs.

    Unlike ``torch.softmax``, a slice that is all ``-inf`` gives zeros, with a zero gradient.

    Example:
        >>> softmax(torch.tensor([[1000.0, 1000.0], [-torch.inf, -torch.inf]]), dim=1)
        tensor([[0.5000, 0.5000],
                [0.0000, 0.0000]])
    """
    dim = _check_axis("x", x, dim)
    if x.numel() == 0:
        return x.softmax(dim)
    if _uses_kernels(x):
        from largemargin.ops.fused_softmax import FusedSoftmax

        dtype = torch.float32 if torch.is_autocast_enabled("cuda") else x.dtype
        axis = _axis_in_memory(x, dim)
        return FusedSoftmax.apply(x.movedim(dim, axis).contiguous(), axis, dtype).movedim(axis, dim)
    if _checks.can_read(x):
        probabilities = x.softmax(dim)
        if not _has_nan_slice(probabilities, dim):
            return probabilities
    empty = _empty_slices(x, dim)
    return x.masked_fill(empty, 0).softmax(dim).masked_fill(empty, 0)


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, dim: int = 1, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return ``-log(softmax(logits, dim))`` at the labels, in float32 or better.

    Args:
        logits: Any shape, with the classes along ``dim``.
        labels: Integers, shaped like ``logits`` without ``dim``.
        dim: The class axis.
        ignore_index: The label of positions that do not count.
        reduction: ``"mean"`` over the counted positions (0 if there are none), ``"sum"`` or
            ``"none"``. Caffe's FULL and BATCH_SIZE are the sum over ``labels.numel()`` and
            over ``math.prod(logits.shape[:dim])``.
    """
    dim = _check_axis("logits", logits, dim)
    _checks.check_reduction(reduction)
    if logits.shape[dim] == 0:
        raise ValueError(f"logits must have a class along dim {dim}, got {tuple(logits.shape)}.")
    shape = (*logits.shape[:dim], *logits.shape[dim + 1 :])
    _checks.check_labels("labels", labels, shape, "logits", logits)
    read = read_labels(labels.long(), logits.shape[dim], ignore_index)
    with without_autocast(logits):
        losses = torch.where(read.counted, _surprise(logits, read.index, dim), 0)
        if reduction == "none":
            return losses
        return (
            losses.sum() if reduction == "sum" else losses.sum() / read.counted.sum().clamp_min(1)
        )


def _surprise(logits: Tensor, labels: Tensor, dim: int) -> Tensor:
    if not _uses_kernels(logits):
        return _plain_surprise(logits, labels.unsqueeze(dim), dim).squeeze(dim)
    from largemargin.ops.fused_softmax import FusedSurprise

    axis = _axis_in_memory(logits, dim)
    ordered = logits.movedim(dim, axis).contiguous()
    return FusedSurprise.apply(ordered, labels.unsqueeze(axis), axis, _plain_surprise).squeeze(axis)


def _plain_surprise(logits: Tensor, index: Tensor, dim: int) -> Tensor:
    dtype = working_dtype(logits)
    if _checks.can_read(logits):
        picked = F.log_softmax(logits, dim, dtype=dtype).gather(dim, index)
        if not _has_nan_slice(picked, dim):
            return -picked
    empty = _empty_slices(logits, dim)
    picked = F.log_softmax(logits.masked_fill(empty, 0), dim, dtype=dtype).gather(dim, index)
    return -picked.masked_fill(empty, -torch.inf)


def _uses_kernels(x: Tensor) -> bool:
    # The compiler fuses the plain form by itself.
    return not torch.compiler.is_compiling() and suits_triton(x) and x.numel() > 0


def _axis_in_memory(x: Tensor, dim: int) -> int:
    """Where to move ``dim`` so that a channels-last tensor is contiguous without a copy."""
    return x.ndim - 1 if x.stride(dim) == 1 else dim


def _has_nan_slice(result: Tensor, dim: int) -> bool:
    # PyTorch's kernels fill a slice that they fail on with NaN, so one value of each tells.
    return bool(result.detach().select(dim, 0).sum().isnan())


def _empty_slices(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True) == -torch.inf


def _check_axis(name: str, x: Tensor, dim: int) -> int:
    _checks.check_floating(name, x)
    if not -x.ndim <= _checks.check_integer("dim", dim) < x.ndim:
        raise ValueError(f"dim must be an axis of {name}, of shape {tuple(x.shape)}, got {dim}.")
    return dim % x.ndim
