"""Triton kernels of softmax and its cross-entropy. `largemargin.ops.softmax.tiled` launches them.

Layout     A contiguous (outer, C, inner) tensor. A position is an (outer, inner) pair.
Grid       (position tiles,); a program walks the classes of its positions.
Precision  float32 throughout.
Traps      Offsets are int64. Labels are compared, never used as addresses. A position that is
           all -inf has a total of 0: its probabilities and gradient are 0, and its loss is inf.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _positions(BLOCK_P: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)


@triton.jit
def _tile(
    start: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of a (positions, classes) tile, and which of them exist."""
    positions, classes = _positions(BLOCK_P), start + tl.arange(0, BLOCK_C)
    first = positions // inner * inner * num_classes + positions % inner
    offsets = first[:, None] + classes.to(tl.int64)[None, :] * inner
    return offsets, (positions[:, None] < count) & (classes[None, :] < num_classes)


@triton.jit
def _peak_and_total(
    x: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.full((BLOCK_P,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_P,), tl.float32)
    for start in range(0, num_classes, BLOCK_C):
        offsets, inside = _tile(start, count, num_classes, inner, BLOCK_P, BLOCK_C)
        logits = tl.load(x + offsets, mask=inside, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logits, axis=1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak[:, None]), axis=1)
        peak = new_peak
    return peak, total


@triton.jit
def softmax_kernel(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    peak, total = _peak_and_total(x, count, num_classes, inner, BLOCK_P, BLOCK_C)
    inverse = 1.0 / tl.where(total == 0, 1.0, total)
    for start in range(0, num_classes, BLOCK_C):
        offsets, inside = _tile(start, count, num_classes, inner, BLOCK_P, BLOCK_C)
        logits = tl.load(x + offsets, mask=inside, other=float("-inf")).to(tl.float32)
        value = tl.exp(logits - peak[:, None]) * inverse[:, None]
        tl.store(out + offsets, value.to(out.dtype.element_ty), mask=inside)


# Mend PyTorch's probabilities, which are NaN where a position is all -inf. One value of each
# position shows that, so nearly always nothing else is read.
@triton.jit
def mend_kernel(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    offsets, inside = _tile(0, count, num_classes, inner, BLOCK_P, 1)
    first = tl.load(out + offsets, mask=inside, other=0.0).to(tl.float32)
    if tl.max((first != first).to(tl.int32)) > 0:
        _, total = _peak_and_total(x, count, num_classes, inner, BLOCK_P, BLOCK_C)
        for start in range(0, num_classes, BLOCK_C):
            at, exists = _tile(start, count, num_classes, inner, BLOCK_P, BLOCK_C)
            tl.store(out + at, 0.0, mask=exists & (total == 0)[:, None])


@triton.jit
def softmax_backward_kernel(
    probabilities: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    expected = tl.zeros((BLOCK_P,), tl.float32)
    for writing in tl.static_range(2):
        for start in range(0, num_classes, BLOCK_C):
            offsets, inside = _tile(start, count, num_classes, inner, BLOCK_P, BLOCK_C)
            p = tl.load(probabilities + offsets, mask=inside, other=0.0).to(tl.float32)
            g = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32)
            if writing:
                value = p * (g - expected[:, None])
                tl.store(out + offsets, value.to(out.dtype.element_ty), mask=inside)
            else:
                expected += tl.sum(p * g, axis=1)


@triton.jit
def normalizer_kernel(
    x: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    peak, total = _peak_and_total(x, count, num_classes, inner, BLOCK_P, BLOCK_C)
    positions = _positions(BLOCK_P)
    tl.store(peaks + positions, peak, mask=positions < count)
    tl.store(totals + positions, total, mask=positions < count)


@triton.jit
def surprise_backward_kernel(
    x: tl.tensor,
    labels: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    num_classes: tl.tensor,
    inner: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    positions = _positions(BLOCK_P)
    label = tl.load(labels + positions, mask=positions < count, other=0).to(tl.int32)
    peak = tl.load(peaks + positions, mask=positions < count, other=0.0)
    total = tl.load(totals + positions, mask=positions < count, other=0.0)
    scale = tl.where(total == 0, 0.0, tl.load(grad + positions, mask=positions < count, other=0.0))
    inverse = 1.0 / tl.where(total == 0, 1.0, total)
    for start in range(0, num_classes, BLOCK_C):
        offsets, inside = _tile(start, count, num_classes, inner, BLOCK_P, BLOCK_C)
        logits = tl.load(x + offsets, mask=inside, other=float("-inf")).to(tl.float32)
        is_label = (start + tl.arange(0, BLOCK_C))[None, :] == label[:, None]
        value = tl.exp(logits - peak[:, None]) * inverse[:, None] - is_label.to(tl.float32)
        tl.store(out + offsets, (value * scale[:, None]).to(out.dtype.element_ty), mask=inside)
