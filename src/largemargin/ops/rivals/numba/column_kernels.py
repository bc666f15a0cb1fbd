"""The mask, the maxima and the exponentials of a block of logits (classes, B), in a pass each.

Each piece of `PIECE` rows gives one row of results. Its rows are taken several at a time, side by
side, so that whole vectors fit any B.
"""

import math

import numpy as np
from numpy import float32

from largemargin.ops.cpu.launch import Kernel
from largemargin.ops.cpu.numbers import (
    Array,
    Part,
    compiled,
    exp_for,
    normal,
    rounded,
    share,
    widened,
)

PIECE = 256
_VECTOR, _FEWEST_LANES = 16, 256


@compiled
def _fold(batch: int) -> int:
    rows = _VECTOR // math.gcd(batch, _VECTOR)
    return rows * max(_FEWEST_LANES // (rows * batch), 1)


@Kernel
def mask_labels(part: Part, logits: Array, labels: Array, first: int) -> None:
    """Add -inf at the labels (count, B) that lie in this block, whose first class is given."""
    for b in share(part, logits.shape[1]):
        for label in labels[:, b]:
            if 0 <= label - first < len(logits):
                hidden = widened(logits[label - first, b]) - float32(np.inf)
                logits[label - first, b] = rounded(hidden, logits)


@Kernel
def peaks(part: Part, logits: Array, out: Array) -> None:
    """Write each piece's maxima. A NaN is passed over."""
    batch = logits.shape[1]
    fold = _fold(batch)
    lanes = np.empty(fold * batch, float32)
    for piece in share(part, len(out)):
        rows = logits[piece * PIECE : (piece + 1) * PIECE]
        lanes[:], out[piece] = -np.inf, -np.inf
        for start in range(0, len(rows), fold):
            flat = rows[start : start + fold].ravel()
            for at in range(len(flat)):
                lanes[at] = widened(flat[at]) if widened(flat[at]) > lanes[at] else lanes[at]
        for row in lanes.reshape(fold, batch):
            for b in range(batch):
                out[piece, b] = max(out[piece, b], row[b])


@Kernel
def exponentiate(
    part: Part, logits: Array, shift: Array, factors: Array | None, out: Array
) -> None:
    """Replace the logits by ``exp(logit - shift)``, times any factor (classes, 1).

    Write each piece's sums, without the factors.
    """
    batch = logits.shape[1]
    fold = _fold(batch)
    lanes, shifts = np.empty(fold * batch, float32), np.empty(fold * batch, float32)
    for at in range(len(shifts)):
        shifts[at] = shift[at % batch]
    for piece in share(part, len(out)):
        rows = logits[piece * PIECE : (piece + 1) * PIECE]
        lanes[:], out[piece] = 0, 0
        for start in range(0, len(rows), fold):
            flat = rows[start : start + fold].ravel()
            for at in range(len(flat)):
                value = exp_for(widened(flat[at]) - shifts[at], flat)
                lanes[at] += value
                flat[at] = rounded(value, flat)
        for row in lanes.reshape(fold, batch):
            for b in range(batch):
                out[piece, b] += row[b]
        if factors is not None:
            for r in range(len(rows)):
                factor = factors[piece * PIECE + r, 0]
                for b in range(batch):
                    rows[r, b] = rounded(normal(widened(rows[r, b]) * factor), rows)
