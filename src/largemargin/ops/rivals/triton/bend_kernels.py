"""`largemargin.ops.rivals.bends` on a tile, and the search for a row's nearest rivals."""

import triton
import triton.language as tl

from largemargin.ops.rivals import bends
from largemargin.ops.rivals.triton.tiles import load_tile

QUADRATIC = tl.constexpr(bends.KINDS.index("quadratic"))
BINARY = tl.constexpr(bends.KINDS.index("binary"))  # And the kinds after it.
LEAST_TOTAL = tl.constexpr(bends.LEAST_TOTAL)
_LEAST_SQUARED_SINE = tl.constexpr(bends.LEAST_SINE**2)


@triton.jit
def bend_tile(
    z: tl.tensor,
    hidden: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    BEND: tl.constexpr,
    POWER: tl.constexpr,
    TRUE_SLOPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the bent logits and their slopes."""
    first = tl.load(terms + rows, mask=rows < batch, other=0.0)[:, None]
    second = tl.load(terms + batch + rows, mask=rows < batch, other=0.0)[:, None]
    third = tl.load(terms + 2 * batch + rows, mask=rows < batch, other=0.0)[:, None]
    fourth = tl.load(terms + 3 * batch + rows, mask=rows < batch, other=1.0)[:, None]
    if BEND == QUADRATIC:
        is_hard, rate = (z > first) & ~hidden, third + fourth * z
        bent, slope = (
            tl.where(is_hard, second + rate * z, z),
            tl.where(is_hard, rate + fourth * z, 1.0),
        )
    else:
        cos = z * (1.0 / fourth)
        turn = tl.full(z.shape, 1.0, tl.float32)
        if BEND != BINARY:
            sine = tl.sqrt(tl.maximum(1.0 - cos * cos, _LEAST_SQUARED_SINE))
            turn, cos = second - third * cos / sine, cos * second + sine * third
        half = 0.5 + 0.5 * cos
        half = tl.where(half < 1e-30, 1e-30, half)  # Unlike `maximum`, it keeps NaN.
        lower = half * half if POWER == 3 else tl.exp2(tl.log2(half) * (POWER - 1))
        bent = (2.0 * half * lower - 1.0) * fourth + first
        slope = lower * turn * POWER if TRUE_SLOPE else tl.full(z.shape, 1.0, tl.float32)
    return bent, slope


@triton.jit
def softplus_and_sigmoid(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    e = tl.exp(-tl.abs(z))
    # log(1 + e) by its series where the sum would round e away.
    series = e * (1.0 - e * (0.5 - e * (1.0 / 3 - e * (0.25 - e * 0.2))))
    softplus = tl.maximum(z, 0.0) + tl.where(e < 0.05, series, tl.log(1.0 + e))
    return softplus, tl.where(z > 0, 1.0, e) / (1.0 + e)


# The logits of one row against the classes of one of its best tiles, which were not kept.
#
# Grid       (B * k,)
# Reads      tiles (B, k); indices (B,), the labels; staged and inverses as `_logits_tile` does.
# Writes     out (B, k * BLOCK_C), with -inf at the label and past the last class.
@triton.jit(do_not_specialize=["k", "count"])
def candidates_kernel(
    cast: tl.tensor,
    staged: tl.tensor,
    inverses: tl.tensor | None,
    indices: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    count: tl.tensor,
    SUB_CENTERS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0) // k
    start = tl.load(tiles + tl.program_id(0)).to(tl.int32) * BLOCK_C
    classes = start + tl.arange(0, BLOCK_C)
    best = tl.full((BLOCK_C,), float("-inf"), tl.float32)
    for centre in range(SUB_CENTERS):
        logits = tl.zeros((BLOCK_C,), tl.float32)
        for dim in range(0, PITCH, BLOCK_D):
            x = load_tile(cast, row, dim, row + 1, PITCH, 1, BLOCK_D).to(tl.float32)
            column = centre * PITCH + dim
            w = load_tile(staged, start, column, count, SUB_CENTERS * PITCH, BLOCK_C, BLOCK_D)
            logits += tl.sum(x * w.to(tl.float32), axis=1)
        if inverses is not None:
            logits *= tl.load(inverses + classes * SUB_CENTERS + centre, classes < count, 0.0)
        best = tl.maximum(best, logits)
    is_rival = (classes < count) & (classes != tl.load(indices + row))
    at = tl.program_id(0).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)
    tl.store(out + at, tl.where(is_rival, best, float("-inf")))
