"""The softmax layer and its cross-entropy, along any axis."""

import torch
from torch import Tensor

from largemargin import _checks
from largemargin._batch import read_labels
from largemargin.ops.fused_softmax import probabilities, surprise
from largemargin.ops.spec import without_autocast


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Return ``exp(x) / exp(x).sum(dim)``, safe for large and ``-inf`` inputs.

    Unlike ``torch.softmax``, a slice that is all ``-inf`` gives zeros, with a zero gradient.

    Example:
        >>> softmax(torch.tensor([[1000.0, 1000.0], [-torch.inf, -torch.inf]]), dim=1)
        tensor([[0.5000, 0.5000],
                [0.0000, 0.0000]])
    """
    dim = _check_axis("x", x, dim)
    return probabilities(x, dim) if x.numel() else x.softmax(dim)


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
        losses = surprise(logits, read.safe, dim)
        if not read.all_count:
            losses = torch.where(read.counted, losses, 0)
        if reduction == "none":
            return losses
        count = labels.numel() if read.all_count else read.counted.sum().clamp_min(1)
        return losses.sum() if reduction == "sum" else losses.sum() / count


def _check_axis(name: str, x: Tensor, dim: int) -> int:
    _checks.check_floating(name, x)
    if not -x.ndim <= _checks.check_integer("dim", dim) < x.ndim:
        raise ValueError(f"dim must be an axis of {name}, of shape {tuple(x.shape)}, got {dim}.")
    return dim % x.ndim
