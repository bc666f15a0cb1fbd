"""Kernels over tiles of logits, for one run of classes at a time.

What they keep is class-major, ``(classes, K * padded)``, so that any number of classes is aligned.
Of a class's sub-centres, the first best one gets the value and the others 0.
Given ``inverses``, the weight's rows are not of length 1. Logits are then multiplied by them, and
so are the values that a product will read.
"""

import triton
import triton.language as tl

from largemargin.ops.rivals.contract import UNSHIFTED
from largemargin.ops.rivals.triton.bend_kernels import (
    BINARY,
    LEAST_TOTAL,
    bend_tile,
    softplus_and_sigmoid,
)
from largemargin.ops.rivals.triton.tiles import (
    ANCHOR,
    BEST,
    LOG_TOTAL,
    NO_RIVAL,
    PEAK,
    SPREAD,
    load_tile,
    store_tile,
)

_LOWEST_UNSHIFTED, _HIGHEST_UNSHIFTED = map(tl.constexpr, UNSHIFTED)
_HEADROOM = tl.constexpr(2.0**14)  # Lifts probabilities out of float16's subnormals.


@triton.jit
def _over_lengths(
    tile: tl.tensor,
    inverses: tl.tensor | None,
    start: tl.tensor,
    centre: tl.tensor,
    count: tl.tensor,
    SUB_CENTERS: tl.constexpr,
) -> tl.tensor:
    if inverses is not None:
        classes = start + tl.arange(0, tile.shape[1])
        tile *= tl.load(inverses + classes * SUB_CENTERS + centre, classes < count, 0.0)[None, :]
    return tile


@triton.jit
def _logits_tile(
    cast: tl.tensor,
    source: tl.tensor,
    inverses: tl.tensor | None,
    row: tl.tensor,
    start: tl.tensor,
    padded: tl.tensor,
    count: tl.tensor,
    STORED: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a float32 tile (rows, classes), and the first sub-centre that reaches each value.

    ``source`` is the staged weight, ``(classes, K * PITCH)``; or if STORED, the values themselves.
    """
    best = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
    winner = tl.zeros((BLOCK_B, BLOCK_C), tl.int8)
    for centre in range(SUB_CENTERS):
        if STORED:
            column, width = centre * padded + row, SUB_CENTERS * padded
            logits = load_tile(source, start, column, count, width, BLOCK_C, BLOCK_B)
            logits = logits.to(tl.float32).T
        else:
            logits = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
            # What overhangs into the next sub-centre meets the zeros past the features' edge.
            for dim in range(0, PITCH, BLOCK_D):
                left = load_tile(cast, row, dim, padded, PITCH, BLOCK_B, BLOCK_D)
                right = load_tile(
                    source, start, centre * PITCH + dim, count, SUB_CENTERS * PITCH,
                    BLOCK_C, BLOCK_D,
                )  # fmt: skip
                logits = tl.dot(left, right.T, logits)
        logits = _over_lengths(logits, inverses, start, centre, count, SUB_CENTERS)
        if SUB_CENTERS == 1:
            best = logits
        else:
            better = (logits > best) | (logits != logits) | (centre == 0)  # NaN must spread.
            best = tl.where(better, logits, best)
            winner = tl.where(better, centre, winner).to(tl.int8)
    return best, winner


@triton.jit
def _hidden(
    indices: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    batch: tl.tensor,
    first_class: tl.tensor,
    count: tl.tensor,
    LABELS: tl.constexpr,
) -> tl.tensor:
    """Return which logits of a tile are labels, or past the last class."""
    hidden = classes[None, :] >= count
    for slot in tl.static_range(LABELS):
        label = tl.load(indices + slot * batch + rows, mask=rows < batch, other=-1)
        hidden = hidden | (classes[None, :] == (label - first_class)[:, None])
    return hidden


@triton.jit
def _plus_offsets(
    logits: tl.tensor, offsets: tl.tensor | None, classes: tl.tensor, count: tl.tensor
) -> tl.tensor:
    if offsets is not None:
        logits += tl.load(offsets + classes, mask=classes < count, other=0.0)[None, :]
    return logits


@triton.jit
def _weights_of(class_weight: tl.tensor | None, classes: tl.tensor, count: tl.tensor) -> tl.tensor:
    weights = (classes < count).to(tl.float32)
    if class_weight is not None:
        weights = tl.load(class_weight + classes, mask=classes < count, other=0.0)
    return weights


@triton.jit
def _store_by_centre(
    out: tl.tensor,
    values: tl.tensor,
    winner: tl.tensor,
    inverses: tl.tensor | None,
    row: tl.tensor,
    start: tl.tensor,
    padded: tl.tensor,
    count: tl.tensor,
    SUB_CENTERS: tl.constexpr,
) -> None:
    for centre in range(SUB_CENTERS):
        own = values if SUB_CENTERS == 1 else tl.where(winner == centre, values, 0.0)
        own = _over_lengths(own, inverses, start, centre, count, SUB_CENTERS)
        store_tile(out, start, centre * padded + row, count, SUB_CENTERS * padded, own.T)


# The peak and the total of each tile's rivals.
#
# Grid       (row tiles * class tiles,), one tile a program. Two programs share a multiprocessor,
#            so that one's exponentials overlap the other's product.
# Writes     partials (class tiles, FIELDS, padded): peak, total, any spread, and any raw best.
#            kept: exp(logit) if DIRECT, and else exp(logit - the tile's peak) * _HEADROOM;
#            times a bend's slope.
# Traps      What DIRECT keeps may overflow; `gradient_kernel` writes those rows again.
@triton.jit(do_not_specialize=["batch", "first_class", "count"])
def score_kernel(
    cast: tl.tensor,
    source: tl.tensor,
    inverses: tl.tensor | None,
    indices: tl.tensor | None,
    class_weight: tl.tensor | None,
    offsets: tl.tensor | None,
    terms: tl.tensor | None,
    table: tl.tensor | None,
    partials: tl.tensor,
    kept: tl.tensor | None,
    batch: tl.tensor,
    padded: tl.tensor,
    first_class: tl.tensor,
    count: tl.tensor,
    STORED: tl.constexpr,
    DIRECT: tl.constexpr,
    SMOOTHING: tl.constexpr,
    RAW_BEST: tl.constexpr,
    BEND: tl.constexpr,
    POWER: tl.constexpr,
    TRUE_SLOPE: tl.constexpr,
    FIELDS: tl.constexpr,
    LABELS: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(padded, BLOCK_B)
    row, tile = tl.program_id(0) % row_tiles * BLOCK_B, tl.program_id(0) // row_tiles
    rows, classes = row + tl.arange(0, BLOCK_B), tile * BLOCK_C + tl.arange(0, BLOCK_C)
    logits, winner = _logits_tile(
        cast, source, inverses, row, tile * BLOCK_C, padded, count,
        STORED, SUB_CENTERS, PITCH, BLOCK_B, BLOCK_C, BLOCK_D,
    )  # fmt: skip
    fields = partials + tile.to(tl.int64) * FIELDS * padded + rows
    hidden = _hidden(indices, rows, classes, batch, first_class, count, LABELS)
    if RAW_BEST:
        best = tl.max(tl.where(hidden, NO_RIVAL, logits), axis=1)
        tl.store(fields + (FIELDS - 1) * padded, best, mask=rows < padded)
    if BEND:
        logits, slope = bend_tile(logits, hidden, terms, rows, batch, BEND, POWER, TRUE_SLOPE)
    logits = _plus_offsets(logits, offsets, classes, count)
    if SMOOTHING:
        anchor = tl.load(table + ANCHOR * batch + rows, mask=rows < batch, other=0.0)
        above = (logits - anchor[:, None]) * _weights_of(class_weight, classes, count)[None, :]
        tl.store(fields + 2 * padded, tl.sum(above, axis=1), mask=rows < padded)
    logits = tl.where(hidden, float("-inf"), logits)
    if BEND >= BINARY:
        peak = tl.zeros((BLOCK_B,), tl.float32)
        parts, shifted = softplus_and_sigmoid(logits)
        tl.store(fields + 2 * padded, tl.sum(shifted, axis=1), mask=rows < padded)
    else:
        peak = tl.maximum(tl.max(logits, axis=1), NO_RIVAL)
        shifted = tl.exp(logits - peak[:, None])
        parts = shifted
    tl.store(fields, peak, mask=rows < padded)
    tl.store(fields + padded, tl.sum(parts, axis=1), mask=rows < padded)
    if kept is not None:
        if BEND:
            shifted *= slope
        shifted *= tl.exp(peak)[:, None] if DIRECT else _HEADROOM
        _store_by_centre(
            kept, shifted, winner, inverses if DIRECT else None, row, tile * BLOCK_C, padded,
            count, SUB_CENTERS,
        )  # fmt: skip


# Fold a run's partials into the table's peak, best, log-total and spread.
#
# Grid       (row tiles,)
# Traps      Unless `resume` is 1, those rows of the table are not yet written.
@triton.jit(do_not_specialize=["batch", "tiles", "resume"])
def merge_kernel(
    partials: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    padded: tl.tensor,
    tiles: tl.tensor,
    resume: tl.tensor,
    RAW_BEST: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B)
    present = rows < batch
    earlier = rows < batch * resume
    peak = tl.load(table + PEAK * batch + rows, mask=earlier, other=NO_RIVAL)
    total = tl.exp(tl.load(table + LOG_TOTAL * batch + rows, mask=earlier, other=0.0))
    spread = tl.load(table + SPREAD * batch + rows, mask=earlier, other=0.0)
    best = tl.load(table + BEST * batch + rows, mask=earlier, other=NO_RIVAL)
    for first in range(0, tiles, BLOCK_T):
        index = first + tl.arange(0, BLOCK_T)
        fields = partials + index.to(tl.int64)[:, None] * FIELDS * padded + rows[None, :]
        inside = index[:, None] < tiles
        peaks = tl.load(fields, mask=inside, other=NO_RIVAL)
        totals = tl.load(fields + padded, mask=inside, other=0.0)
        higher = tl.maximum(peak, tl.max(peaks, axis=0))
        total *= tl.exp(peak - higher)
        total += tl.sum(totals * tl.exp(peaks - higher[None, :]), axis=0)
        peak = higher
        if FIELDS - RAW_BEST == 3:
            spread += tl.sum(tl.load(fields + 2 * padded, mask=inside, other=0.0), axis=0)
        if RAW_BEST:
            peaks = tl.load(fields + (FIELDS - 1) * padded, mask=inside, other=NO_RIVAL)
        best = tl.maximum(best, tl.max(peaks, axis=0))
    tl.debug_barrier()  # Other warps read what is overwritten here.
    tl.store(table + PEAK * batch + rows, peak, mask=present)
    tl.store(table + LOG_TOTAL * batch + rows, tl.log(total + LEAST_TOTAL), mask=present)
    tl.store(table + BEST * batch + rows, best, mask=present)
    tl.store(table + SPREAD * batch + rows, spread, mask=present)


# A run's gradient of logits, up to a factor for each row:
#
#     DIRECT    out = exp(logit - shift), where the shift is 0 unless that would not fit.
#     else      out = the gradient; in float16 over a factor that `largest` sets for all rows.
#
# Grid       (row tiles * splits,); a program takes every `splits`-th tile of classes.
# Reads      source, as in `_logits_tile`. Given `partials`, it is what `score_kernel` kept.
# Writes     out, factors (padded,), and weighted (padded, PITCH): the features times their factor.
# Traps      With `as_kept`, out is what forward kept, and a row tile without shifts is left so.
#            Writing the others gives the same values each time, so backward may repeat.
@triton.jit(do_not_specialize=["batch", "first_class", "count", "splits", "as_kept"])
def gradient_kernel(
    cast: tl.tensor,
    source: tl.tensor,
    inverses: tl.tensor | None,
    indices: tl.tensor,
    class_weight: tl.tensor | None,
    offsets: tl.tensor | None,
    terms: tl.tensor | None,
    table: tl.tensor,
    partials: tl.tensor | None,
    out: tl.tensor,
    grad: tl.tensor,
    largest: tl.tensor | None,
    factors: tl.tensor,
    weighted: tl.tensor | None,
    splits: tl.tensor,
    as_kept: tl.tensor,
    batch: tl.tensor,
    padded: tl.tensor,
    first_class: tl.tensor,
    count: tl.tensor,
    STORED: tl.constexpr,
    DIRECT: tl.constexpr,
    SMOOTHING: tl.constexpr,
    RAW_BEST: tl.constexpr,
    BEND: tl.constexpr,
    POWER: tl.constexpr,
    TRUE_SLOPE: tl.constexpr,
    FIELDS: tl.constexpr,
    LABELS: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(padded, BLOCK_B)
    row, split = tl.program_id(0) % row_tiles * BLOCK_B, tl.program_id(0) // row_tiles
    rows = row + tl.arange(0, BLOCK_B)
    present = rows < batch
    peak = tl.load(table + PEAK * batch + rows, mask=present, other=0.0)
    of_total = tl.load(grad + LOG_TOTAL * batch + rows, mask=present, other=0.0)
    of_total *= tl.exp(-tl.load(table + LOG_TOTAL * batch + rows, mask=present, other=0.0))
    stop = tl.cdiv(count, BLOCK_C)
    if DIRECT:
        fits = (peak > _LOWEST_UNSHIFTED) & (peak < _HIGHEST_UNSHIFTED)
        shift = tl.where(fits, 0.0, peak)
        factor = of_total * tl.exp(shift - peak)
        stop = tl.where((as_kept != 0) & (tl.min(fits.to(tl.int32)) == 1), 0, stop)
    else:
        shift, factor = peak, tl.full((BLOCK_B,), 1.0, tl.float32)
        if largest is not None:
            factor *= tl.maximum(tl.load(largest) / _HEADROOM, 1e-37)
    if split == 0:
        tl.store(factors + rows, factor, mask=rows < padded)
    if weighted is not None:
        for dim in range(split * BLOCK_D, PITCH, splits * BLOCK_D):
            part = load_tile(cast, row, dim, padded, PITCH, BLOCK_B, BLOCK_D).to(tl.float32)
            store_tile(weighted, row, dim, padded, PITCH, part * factor[:, None])
    for tile in range(split, stop, splits):
        start = tile * BLOCK_C
        classes = start + tl.arange(0, BLOCK_C)
        values, winner = _logits_tile(
            cast, source, inverses if partials is None else None, row, start, padded, count,
            STORED, SUB_CENTERS, PITCH, BLOCK_B, BLOCK_C, BLOCK_D,
        )  # fmt: skip
        if partials is not None:
            fields = partials + tl.cast(tile, tl.int64) * FIELDS * padded + rows
            tile_peak = tl.load(fields, mask=present, other=0.0)
            values *= (tl.exp(tile_peak - shift) / _HEADROOM)[:, None]
        else:
            hidden = _hidden(indices, rows, classes, batch, first_class, count, LABELS)
            if BEND:
                values, slope = bend_tile(
                    values, hidden, terms, rows, batch, BEND, POWER, TRUE_SLOPE
                )
            values = tl.where(hidden, float("-inf"), _plus_offsets(values, offsets, classes, count))
            values = (
                softplus_and_sigmoid(values)[1]
                if BEND >= BINARY
                else tl.exp(values - shift[:, None])
            )
        if not DIRECT:
            values *= (of_total / factor)[:, None]
        if SMOOTHING:
            of_spread = tl.load(grad + SPREAD * batch + rows, mask=present, other=0.0) / factor
            values += of_spread[:, None] * _weights_of(class_weight, classes, count)[None, :]
        if BEND:
            values *= slope
        if STORED:
            tl.debug_barrier()  # `out` may be the source.
        _store_by_centre(out, values, winner, inverses, row, start, padded, count, SUB_CENTERS)
