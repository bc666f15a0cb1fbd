"""Kernels that write the weight's gradient, in its own dtype and without padding.

With unit weights a row's length has no effect, so its gradient loses its part along the row and
is divided by that length. ``scale``, if given, points to a factor for all rows. If DIVIDED, the
values have been divided already, and ``staged`` is the weight itself.
"""

import triton
import triton.language as tl

from largemargin.ops.rivals.triton.tiles import inverse, length, load_rows, load_tile, store_tile


# out = values @ weighted, projected before it is written.
#
# Grid       (tiles of weight rows,). A program holds whole rows, in two halves.
# Reads      values (count, padded); weighted (padded, PITCH); if UNIT, staged (count, PITCH).
# Memory     3 * BLOCK_B * (BLOCK_R + 2 * HALF) half-precision numbers of shared memory.
@triton.jit(do_not_specialize=["count"])
def projected_product_kernel(
    values: tl.tensor,
    weighted: tl.tensor,
    staged: tl.tensor | None,
    inverses: tl.tensor | None,
    scale: tl.tensor | None,
    out: tl.tensor,
    count: tl.tensor,
    padded: tl.tensor,
    DIVIDED: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_B: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_R
    left, right = tl.zeros((BLOCK_R, HALF), tl.float32), tl.zeros((BLOCK_R, HALF), tl.float32)
    for row in range(0, padded, BLOCK_B):
        tile = load_tile(values, first, row, count, padded, BLOCK_R, BLOCK_B)
        left = tl.dot(tile, load_tile(weighted, row, 0, padded, PITCH, BLOCK_B, HALF), left)
        right = tl.dot(tile, load_tile(weighted, row, HALF, padded, PITCH, BLOCK_B, HALF), right)
    factor = tl.full((BLOCK_R,), 1.0, tl.float32)
    if staged is not None:
        unit_left = load_tile(staged, first, 0, count, PITCH, BLOCK_R, HALF).to(tl.float32)
        unit_right = load_tile(staged, first, HALF, count, PITCH, BLOCK_R, HALF).to(tl.float32)
        radial = tl.sum(left * unit_left + right * unit_right, axis=1)[:, None]
        rows = first + tl.arange(0, BLOCK_R)
        of_row = tl.load(inverses + rows, mask=rows < count, other=0.0)
        if DIVIDED:
            radial = radial * of_row[:, None] * of_row[:, None]
        else:
            factor = of_row
        left, right = left - unit_left * radial, right - unit_right * radial
    if scale is not None:
        factor *= tl.load(scale)
    store_tile(out, first, 0, count, WIDTH, left * factor[:, None])
    store_tile(out, first, HALF, count, WIDTH, right * factor[:, None])


@triton.jit
def projected(grad: tl.tensor, rows: tl.tensor, DIVIDED: tl.constexpr) -> tl.tensor:
    factor = inverse(length(rows), 1.0)[:, None]
    unit = rows * factor
    grad -= unit * tl.sum(grad * unit, axis=1)[:, None]
    return grad if DIVIDED else grad * factor


# The same from a float32 product (count, PITCH) that cuBLAS made, which may be `out`.
#
# Grid       (tiles of weight rows,)
@triton.jit(do_not_specialize=["count"])
def project_kernel(
    product: tl.tensor,
    weight: tl.tensor | None,
    scale: tl.tensor | None,
    out: tl.tensor,
    count: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    DIVIDED: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_R
    grad = load_tile(product, first, 0, count, PITCH, BLOCK_R, BLOCK_D)
    if weight is not None:
        rows = first + tl.arange(0, BLOCK_R)
        own = load_rows(weight, rows, rows < count, weight_stride, weight_step, WIDTH, BLOCK_D)
        grad = projected(grad, own, DIVIDED)
    if scale is not None:
        grad *= tl.load(scale)
    tl.debug_barrier()
    store_tile(out, first, 0, count, WIDTH, grad)
