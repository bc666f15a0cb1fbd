"""What the kernels share: the table's rows, and tiles of a matrix however it was passed."""

import triton
import triton.language as tl

from largemargin.ops.rivals import contract

PEAK = tl.constexpr(contract.PEAK)
ANCHOR = tl.constexpr(contract.ANCHOR)
BEST = tl.constexpr(contract.BEST)
LOG_TOTAL = tl.constexpr(contract.LOG_TOTAL)
SPREAD = tl.constexpr(contract.SPREAD)
FEATURE_NORM = tl.constexpr(contract.FEATURE_NORM)
ROW_FIELDS = tl.constexpr(contract.ROW_FIELDS)
NO_RIVAL = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _addresses(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], inside


@triton.jit
def load_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Read from a dense matrix, given as a pointer or a descriptor. Past an edge it is zeros."""
    if isinstance(matrix, tl.tensor):
        addresses, inside = _addresses(matrix, row, column, height, width, ROWS, COLUMNS)
        tile = tl.load(addresses, mask=inside, other=0.0)
    else:
        tile = matrix.load([row, column])
    return tile


@triton.jit
def store_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
) -> None:
    if isinstance(matrix, tl.tensor):
        at, inside = _addresses(matrix, row, column, height, width, tile.shape[0], tile.shape[1])
        tl.store(at, tile.to(matrix.dtype.element_ty), mask=inside)
    else:
        matrix.store([row, column], tile.to(matrix.dtype))


@triton.jit
def load_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    row_stride: tl.tensor,
    dim_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Read whole rows of a matrix with any strides, as float32."""
    dims = tl.arange(0, BLOCK_D)
    offsets = rows.to(tl.int64)[:, None] * row_stride + dims.to(tl.int64)[None, :] * dim_stride
    inside = present[:, None] & (dims[None, :] < WIDTH)
    return tl.load(matrix + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def length(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(tl.sum(rows * rows, axis=1))


@triton.jit
def inverse(norm: tl.tensor, OF_ZERO: tl.constexpr) -> tl.tensor:
    """``1 / norm``. A zero feature's is 0 and a zero weight row's is 1, as in `geometry`."""
    return tl.where(norm == 0, OF_ZERO, 1.0 / tl.where(norm == 0, 1.0, norm))
