"""A batch, checked and flattened to rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from largemargin._checks import (
    check_device,
    check_features,
    check_labels,
    check_number,
    check_range,
)
from largemargin._core.soft_labels import take_apart
from largemargin._torch import can_read
from largemargin.ops.precision import working_dtype

Mix = tuple[Tensor, float | Tensor]


class Batch(NamedTuple):
    features: Tensor  # (B, D)
    labels: Tensor  # (B,), or (2, B) when mixed; int64.
    by_row: dict[str, Tensor]  # Any of `NEUTRAL`'s; (B,), float32 or better.
    is_soft: bool = False  # Whether the labels came as probabilities.


_FEW_LABELS = 64  # Python looks through these sooner than PyTorch starts.
# What a row may carry, with the value that has no effect. The share is the second label's.
NEUTRAL = {"share": 0.0, "smoothing": 0.0, "sample_weight": 1.0}


def flatten_features(features: Tensor, weight: Tensor) -> Tensor:
    check_features(features, weight)
    return features if features.ndim == 2 else features.reshape(-1, features.shape[-1])


def flatten_batch(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    num_classes: int | None = None,
    mix: Mix | None = None,
    sample_weight: Tensor | None = None,
) -> Batch:
    """With ``num_classes``, the labels may be probabilities."""
    rows, shape = flatten_features(features, weight), features.shape[:-1]
    is_soft = isinstance(labels, Tensor) and labels.ndim == features.ndim
    if is_soft := is_soft and labels.shape == (*shape, num_classes):
        check_device("labels", labels, features.device)
        if mix is not None:
            raise ValueError("mix must be None with soft labels, which carry their own.")
        flat, by_row = take_apart(
            labels.reshape(-1, labels.shape[-1]), working_dtype(features, weight)
        )
    else:
        check_labels("labels", labels, shape, "features", features)
        is_flat = labels.ndim == 1 and labels.dtype == torch.int64  # Small heads count their ops.
        flat, by_row = labels if is_flat else labels.flatten().long(), {}
    if mix is not None:
        if not isinstance(mix, (tuple, list)) or len(mix) != 2:
            raise TypeError(f"mix must be a pair (other_labels, share_of_other), got {type(mix)}.")
        check_labels("mix's labels", mix[0], shape, "features", features)
        flat = torch.stack([flat, mix[0].flatten().long()])
        ones = rows.new_ones(rows.shape[0], dtype=working_dtype(features, weight))
        by_row["share"] = _share_of_rows(mix[1], shape, ones)
    if sample_weight is not None:
        if not isinstance(sample_weight, Tensor) or sample_weight.shape != shape:
            raise ValueError(f"sample_weight must be a tensor of shape {tuple(shape)}, one a row.")
        check_device("sample_weight", sample_weight, features.device)
        by_row["sample_weight"] = sample_weight.flatten().to(working_dtype(features, weight))
    return Batch(rows, flat, by_row, is_soft)


def _share_of_rows(share: float | Tensor, shape: torch.Size, ones: Tensor) -> Tensor:
    if not isinstance(share, Tensor):
        # A product, unlike a fill, lets a compiled graph take each new number as an input.
        return ones * check_number("mix's share", share, 0, 1)
    if share.ndim and share.shape != shape:
        raise ValueError(
            f"mix's share must be one number, or have the labels' shape {tuple(shape)}, "
            f"got {tuple(share.shape)}."
        )
    check_range("mix's share", share, 1)
    return ones * (share.flatten() if share.ndim else share).to(ones.dtype)


def all_labels_count(labels: Tensor, num_classes: int, ignore_index: int) -> bool:
    """Whether no label is ignored, which spares a small head a dozen ops. Bad ones are refused.

    Where Python may not look, the answer is False, and `read_labels` checks them on the device.
    """
    if not (can_read(labels) and labels.numel()):
        return False
    if labels.ndim == 1 and labels.shape[0] <= _FEW_LABELS:
        values = labels.tolist()
        low, high = min(values), max(values)
    else:
        low, high = (bound.item() for bound in torch.aminmax(labels))
    if low >= 0 and high < num_classes:
        return not low <= ignore_index <= high
    _check_range(labels.masked_fill(labels == ignore_index, 0), num_classes, ignore_index)
    return False


def read_labels(labels: Tensor, num_classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return which labels count, and the labels with 0 for the others, for look-ups."""
    ignored = labels == ignore_index
    safe = labels.masked_fill(ignored, 0)
    if not can_read(labels):
        _check_range(safe, num_classes, ignore_index)
        # A graph may look a label up before it checks it, and fail with a message of its own.
        safe = safe.clamp(0, num_classes - 1)
    return ~ignored, safe


def _check_range(labels: Tensor, num_classes: int, ignore_index: int) -> None:
    check_range("labels", labels, num_classes - 1, f" or equal ignore_index ({ignore_index})")
