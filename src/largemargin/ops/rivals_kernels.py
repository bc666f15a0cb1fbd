"""Triton kernels of the rivals op. `largemargin.ops.tiled` launches them.

Common to all: offsets are int64, as C * D can pass 2^31. Labels are compared, never used as
addresses. Each output is written once, without atomics, so runs repeat bit for bit. Sizes that
depend on the batch are not specialised, so a new batch size compiles nothing.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _score_tile(
    features: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    batch: tl.tensor,
    num_classes: tl.tensor,
    WIDTH: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile of float32 logits, and the first sub-centre that reaches each."""
    # Past an edge the last row is read again, which keeps masks out of the inner loop.
    feature_rows = features + tl.minimum(rows, batch - 1).to(tl.int64)[:, None] * WIDTH
    first_rows = tl.minimum(classes, num_classes - 1).to(tl.int64) * SUB_CENTERS
    best = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
    winner = tl.zeros((BLOCK_B, BLOCK_C), tl.int32)
    for centre in range(SUB_CENTERS):
        weight_rows = weight + (first_rows + centre)[None, :] * WIDTH
        logits = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
        for start in range(0, WIDTH, BLOCK_D):
            dims = start + tl.arange(0, BLOCK_D)
            if WIDTH % BLOCK_D == 0:
                left = tl.load(feature_rows + dims[None, :])
                right = tl.load(weight_rows + dims[:, None])
            else:
                left = tl.load(feature_rows + dims[None, :], mask=dims[None, :] < WIDTH, other=0.0)
                right = tl.load(weight_rows + dims[:, None], mask=dims[:, None] < WIDTH, other=0.0)
            logits = tl.dot(left, right, logits, input_precision=PRECISION)
        if SUB_CENTERS == 1:
            best = logits
        else:
            better = (logits > best) | (logits != logits) | (centre == 0)  # NaN must spread.
            best = tl.where(better, logits, best)
            winner = tl.where(better, centre, winner)
    return best, winner


@triton.jit
def _mask_tile(
    logits: tl.tensor,
    labels: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    batch: tl.tensor,
    num_classes: tl.tensor,
    MIXED: tl.constexpr,
) -> tl.tensor:
    """Set the labels' logits, and those past the last class, to -inf."""
    label = tl.load(labels + rows, mask=rows < batch, other=-1).to(tl.int32)
    hidden = (classes[None, :] == label[:, None]) | (classes[None, :] >= num_classes)
    if MIXED:
        label = tl.load(labels + batch + rows, mask=rows < batch, other=-1).to(tl.int32)
        hidden = hidden | (classes[None, :] == label[:, None])
    return tl.where(hidden, float("-inf"), logits)


# The rivals' log-sum-exp over one split of the classes, without storing the logits.
#
# Grid       (row tiles, splits); a program walks `tiles_per_split` tiles of classes.
# Reads      features (B, D) and weight (C * K, D), contiguous, of one dtype; labels (1 or 2, B).
# Writes     partial_rivals and partial_sums (splits, B); exp(logit), unshifted, into the first
#            `kept_classes` columns of kept (B, kept_stride).
# Precision  Logits, maxima and sums are float32.
# Traps      A split with no rival yields -inf, not NaN. What is kept may overflow; the caller
#            sees that from the result, and has `gradient_kernel` write those rows again.
@triton.jit(do_not_specialize=["batch", "num_classes", "tiles_per_split", "kept_classes"])
def rivals_kernel(
    features: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    sum_weight: tl.tensor | None,
    partial_rivals: tl.tensor,
    partial_sums: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    kept_classes: tl.tensor,
    batch: tl.tensor,
    num_classes: tl.tensor,
    tiles_per_split: tl.tensor,
    WIDTH: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    MIXED: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B)
    first_tile = tl.program_id(1) * tiles_per_split
    last_tile = tl.minimum(first_tile + tiles_per_split, tl.cdiv(num_classes, BLOCK_C))
    peak = tl.full((BLOCK_B,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_B,), tl.float32)
    logit_sum = tl.zeros((BLOCK_B,), tl.float32)
    for tile in range(first_tile, last_tile):
        classes = tile * BLOCK_C + tl.arange(0, BLOCK_C)
        logits, _ = _score_tile(
            features, weight, rows, classes, batch, num_classes,
            WIDTH, SUB_CENTERS, BLOCK_B, BLOCK_C, BLOCK_D, PRECISION,
        )  # fmt: skip
        if sum_weight is not None:
            weights = tl.load(sum_weight + classes, mask=classes < num_classes, other=0.0)
            logit_sum += tl.sum(logits * weights[None, :], axis=1)
        logits = _mask_tile(logits, labels, rows, classes, batch, num_classes, MIXED)
        new_peak = tl.maximum(peak, tl.max(logits, axis=1))
        shifted = tl.exp(logits - new_peak[:, None])
        total = total * tl.exp(peak - new_peak) + tl.sum(shifted, axis=1)
        peak = new_peak
        if tile * BLOCK_C < kept_classes:
            tl.store(
                kept + rows.to(tl.int64)[:, None] * kept_stride + classes[None, :],
                (shifted * tl.exp(peak)[:, None]).to(kept.dtype.element_ty),
                mask=rows[:, None] < batch,
            )
    slot = tl.program_id(1).to(tl.int64) * batch + rows
    tl.store(partial_rivals + slot, peak + tl.log(total), mask=rows < batch)
    if sum_weight is not None:
        tl.store(partial_sums + slot, logit_sum, mask=rows < batch)


# The gradient of a run of logits, up to a factor for each row that the caller applies:
#
#     out[b, c] = rivals_share[b] exp(logit[b, c] - shift[b]) + sum_share[b] sum_weight[c]
#
# Grid       (row tiles, splits) over the classes from `first_tile` up to `stop_tile`.
# Writes     out (B, out_stride), in whole tiles. With sub-centres, the best one's column gets the
#            value and the others 0.
# Traps      With `only_shifted`, a tile of rows whose shifts are all 0 is left as forward kept it.
@triton.jit(
    do_not_specialize=[
        "batch", "num_classes", "tiles_per_split", "first_tile", "stop_tile", "only_shifted",
    ]
)  # fmt: skip
def gradient_kernel(
    features: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    sum_weight: tl.tensor | None,
    shift: tl.tensor,
    rivals_share: tl.tensor,
    sum_share: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    only_shifted: tl.tensor,
    first_tile: tl.tensor,
    stop_tile: tl.tensor,
    batch: tl.tensor,
    num_classes: tl.tensor,
    tiles_per_split: tl.tensor,
    WIDTH: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    MIXED: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B)
    row_shift = tl.load(shift + rows, mask=rows < batch, other=0.0)
    start = first_tile + tl.program_id(1) * tiles_per_split
    stop = tl.minimum(start + tiles_per_split, stop_tile)
    if only_shifted != 0:
        stop = tl.where(tl.sum((row_shift != 0).to(tl.int32)) == 0, start, stop)
    out_rows = out + rows.to(tl.int64)[:, None] * out_stride
    for tile in range(start, stop):
        classes = tile * BLOCK_C + tl.arange(0, BLOCK_C)
        logits, winner = _score_tile(
            features, weight, rows, classes, batch, num_classes,
            WIDTH, SUB_CENTERS, BLOCK_B, BLOCK_C, BLOCK_D, PRECISION,
        )  # fmt: skip
        logits = _mask_tile(logits, labels, rows, classes, batch, num_classes, MIXED)
        grad = tl.exp(logits - row_shift[:, None])
        grad *= tl.load(rivals_share + rows, mask=rows < batch, other=0.0)[:, None]
        if sum_weight is not None:
            weights = tl.load(sum_weight + classes, mask=classes < num_classes, other=0.0)
            grad += tl.load(sum_share + rows, mask=rows < batch, other=0.0)[:, None] * weights
        columns = ((tile - first_tile) * BLOCK_C + tl.arange(0, BLOCK_C)) * SUB_CENTERS
        for centre in range(SUB_CENTERS):
            value = grad if SUB_CENTERS == 1 else tl.where(winner == centre, grad, 0.0)
            tl.store(
                out_rows + (columns + centre)[None, :],
                value.to(out.dtype.element_ty),
                mask=rows[:, None] < batch,
            )


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    num_rows: tl.tensor,
    row_stride: tl.tensor,
    dim_stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    inside = (rows[:, None] < num_rows) & (dims[None, :] < WIDTH)
    offsets = rows[:, None] * row_stride + dims.to(tl.int64)[None, :] * dim_stride
    return tl.load(matrix + offsets, mask=inside, other=0.0).to(tl.float32)


# One pass over weight rows, for both ends of the op. With `inverse = 1 / |weight row|`:
#
#     without grad:  out = weight, times inverse if UNIT
#     with grad:     out = grad * scale; if UNIT, less its part along the row, times inverse
#
# Grid       (row tiles,). A row is read twice if UNIT; the second read hits the cache.
# Reads      weight (R, D), any strides; grad (R, D), contiguous float32, which may be `out`.
# Traps      A zero row gives zeros.
@triton.jit(do_not_specialize=["num_rows"])
def weight_rows_kernel(
    weight: tl.tensor,
    grad: tl.tensor | None,
    scale: tl.tensor | None,
    out: tl.tensor,
    num_rows: tl.tensor,
    row_stride: tl.tensor,
    dim_stride: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    square = tl.zeros((BLOCK_R,), tl.float32)
    radial = tl.zeros((BLOCK_R,), tl.float32)
    factor = tl.full((BLOCK_R,), 1.0, tl.float32)
    if UNIT:
        for start in range(0, WIDTH, BLOCK_D):
            dims = start + tl.arange(0, BLOCK_D)
            part = _load_rows(weight, rows, dims, num_rows, row_stride, dim_stride, WIDTH)
            square += tl.sum(part * part, axis=1)
            if grad is not None:
                radial += tl.sum(part * _load_rows(grad, rows, dims, num_rows, WIDTH, 1, WIDTH), 1)
        factor = 1.0 / tl.sqrt_rn(tl.where(square == 0, float("inf"), square))
        radial = radial * factor * factor
    if scale is not None:
        factor *= tl.load(scale)
    for start in range(0, WIDTH, BLOCK_D):
        dims = start + tl.arange(0, BLOCK_D)
        if grad is None:
            value = _load_rows(weight, rows, dims, num_rows, row_stride, dim_stride, WIDTH)
        else:
            value = _load_rows(grad, rows, dims, num_rows, WIDTH, 1, WIDTH)
            if UNIT:
                part = _load_rows(weight, rows, dims, num_rows, row_stride, dim_stride, WIDTH)
                value -= part * radial[:, None]
        tl.store(
            out + rows[:, None] * WIDTH + dims[None, :],
            (value * factor[:, None]).to(out.dtype.element_ty),
            mask=(rows[:, None] < num_rows) & (dims[None, :] < WIDTH),
        )
