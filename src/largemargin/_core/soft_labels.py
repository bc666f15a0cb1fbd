"""Reading labels that are given as probabilities, as mixup and CutMix hand them over.

A margin belongs to a class that a row is of. So a row of probabilities is taken apart into an even
floor, which is label smoothing, and up to two labels above it, which are a mix.
"""

import torch
from torch import Tensor

from largemargin._checks import check_true
from largemargin._torch import can_read
from largemargin.ops.selection import top_k_and_least


def take_apart(soft: Tensor, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the labels of probabilities (B, C), and each row's ``share`` and ``smoothing``."""
    classes, rounding = (
        soft.shape[1],
        torch.finfo(soft.dtype).eps if soft.is_floating_point() else 0,
    )
    soft = soft.detach().to(dtype)
    values, places, lowest = top_k_and_least(soft, 3)
    # Of two classes, both are labels.
    floor = values[:, 2] if classes > 2 else torch.zeros_like(values[:, 0])
    first, second = values[:, 0] - floor, values[:, 1] - floor
    smoothing, tolerance = floor * classes, max(4 * rounding, 1e-4)
    is_even = (floor - lowest <= tolerance * floor + 1e-12) & (lowest >= 0)
    check_true(
        is_even & ((first + second + smoothing - 1).abs() <= tolerance),
        "Each row of soft labels must sum to 1, and have at most two classes above an even floor. "
        "For other targets, use cross_entropy on head.logits(features).",
    )
    share = second / (first + second).clamp_min(1e-30)
    other = torch.where(share > 0, places[:, 1], places[:, 0])
    labels, by_row = torch.stack([places[:, 0], other]), {"share": share, "smoothing": smoothing}
    if can_read(soft):
        by_row = {name: values for name, values in by_row.items() if values.any()}
    return labels if "share" in by_row else labels[0], by_row
