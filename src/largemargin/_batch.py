"""A batch, checked and flattened to rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from largemargin._checks import can_read, check_features, check_labels, check_number, check_range
from largemargin.ops.spec import working_dtype

Mix = tuple[Tensor, float | Tensor]


class Batch(NamedTuple):
    features: Tensor  # (B, D), float32 or float64.
    labels: Tensor  # (B,), or (2, B) when mixed; int64.
    share: Tensor | None  # (B,): the second label's share, when mixed.


class Labels(NamedTuple):
    """Labels whose range is checked, in the three forms that the loss needs."""

    counted: Tensor  # False where the label is ignored.
    safe: Tensor  # For look-ups: 0 where ignored.
    masked: Tensor  # For the rivals op: -1 where ignored.
    all_count: bool = False  # Known to ignore none, which spares a small head a dozen ops.


def flatten_features(features: Tensor, weight: Tensor) -> Tensor:
    check_features(features, weight)
    rows = features if features.ndim == 2 else features.reshape(-1, features.shape[-1])
    return rows.to(working_dtype(features, weight))


def flatten_batch(features: Tensor, weight: Tensor, labels: Tensor, mix: Mix | None) -> Batch:
    rows = flatten_features(features, weight)
    check_labels("labels", labels, features.shape[:-1], "features", features)
    if mix is None:
        return Batch(rows, labels.flatten().long(), None)
    if not isinstance(mix, (tuple, list)) or len(mix) != 2:
        raise TypeError(f"mix must be a pair (other_labels, share_of_other), got {type(mix)}.")
    other, share = mix
    check_labels("mix's labels", other, features.shape[:-1], "features", features)
    both = torch.stack([labels.flatten().long(), other.flatten().long()])
    return Batch(rows, both, _share_of_rows(share, labels.shape, rows))


def _share_of_rows(share: float | Tensor, shape: torch.Size, rows: Tensor) -> Tensor:
    if not isinstance(share, Tensor):
        # A product, unlike a fill, lets a compiled graph take each new number as an input.
        return rows.new_ones(rows.shape[0]) * check_number("mix's share", share, 0, 1)
    if share.ndim and share.shape != shape:
        raise ValueError(
            f"mix's share must be one number, or have the labels' shape {tuple(shape)}, "
            f"got {tuple(share.shape)}."
        )
    check_range("mix's share", share, 1)
    return rows.new_ones(rows.shape[0]) * (share.flatten() if share.ndim else share).to(rows.dtype)


def read_labels(labels: Tensor, num_classes: int, ignore_index: int) -> Labels:
    if labels.numel() and can_read(labels):
        low, high = (bound.item() for bound in torch.aminmax(labels))
        if low >= 0 and high < num_classes and not low <= ignore_index <= high:
            return Labels(torch.ones_like(labels, dtype=torch.bool), labels, labels, True)
    ignored = labels == ignore_index
    index = labels.masked_fill(ignored, 0)
    check_range("labels", index, num_classes - 1, f" or equal ignore_index ({ignore_index})")
    if torch.compiler.is_compiling():
        # The graph may look a label up before it checks it, and fail with a message of its own.
        index = index.clamp(0, num_classes - 1)
    return Labels(~ignored, index, index.masked_fill(ignored, -1))
