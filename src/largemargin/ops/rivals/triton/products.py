"""Products with a float32 result: cuBLAS's, and our own for calls that are recorded.

A graph that held a cuBLAS product would hold the address of its workspace, which PyTorch frees
whenever ``torch.compile`` records a graph of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from largemargin.ops.rivals.triton.tiles import load_tile, store_tile

_HALF_TILE, _FLOAT32_TILE = (128, 128, 64), (64, 64, 32)
_ENOUGH_PROGRAMS, _FEWEST_STEPS = 256, 4


def float32_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``left @ right``, by cuBLAS."""
    if left.dtype == torch.float32 or not left.is_cuda:
        # Only CUDA has `out_dtype`; the interpreter's CPU tensors get the same values this way.
        return torch.mm(left.float(), right.float(), out=out)
    settings = torch.backends.cuda.matmul
    if left.dtype != torch.float16 or not settings.allow_fp16_accumulation:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    settings.allow_fp16_accumulation = False  # PyTorch refuses it with a float32 result.
    try:
        return float32_product(left, right, out)
    finally:
        settings.allow_fp16_accumulation = True


def recordable_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """The same for matrices that are dense by rows or by columns, in multiples of 8."""
    (height, depth), width = left.shape, right.shape[1]
    tile = _FLOAT32_TILE if left.dtype == torch.float32 else _HALF_TILE
    tiles, steps = -(-height // tile[0]) * -(-width // tile[1]), -(-depth // tile[2])
    each = max(-(-steps * tiles // _ENOUGH_PROGRAMS), _FEWEST_STEPS)
    splits = -(-steps // each)
    out = left.new_empty(height, width, dtype=torch.float32) if out is None else out
    parts = out if splits == 1 else out.new_empty(splits, height, width)
    turned = [not matrix.is_contiguous() for matrix in (left, right)]
    product_kernel[(tiles, splits)](
        left, right, parts, height, depth, width // 8, each, *turned, *tile,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return out if splits == 1 else torch.sum(parts, 0, out=out)


@triton.jit
def _operand(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    # The rounding changes nothing, but proves to the compiler that rows are aligned.
    if TURNED:
        tile = load_tile(matrix, column, row, width, height // 8 * 8, COLUMNS, ROWS).T
    else:
        tile = load_tile(matrix, row, column, height, width // 8 * 8, ROWS, COLUMNS)
    return tile


# parts[split] = left @ right, over that split's `steps` blocks of the depth.
#
# Grid       (tiles of the result, splits)
# Reads      left (height, depth) and right (depth, 8 * eighths); each its transpose if TURNED.
# Precision  Float32 operands are not rounded to TF32.
@triton.jit(do_not_specialize=["height", "depth", "eighths", "steps"])
def product_kernel(
    left: tl.tensor,
    right: tl.tensor,
    parts: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    eighths: tl.tensor,
    steps: tl.tensor,
    LEFT_TURNED: tl.constexpr,
    RIGHT_TURNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    width, split = 8 * eighths, tl.program_id(1)
    across = tl.cdiv(width, BLOCK_N)
    row, column = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(depth, BLOCK_K))):
        at = step * BLOCK_K
        a = _operand(left, row, at, height, depth, LEFT_TURNED, BLOCK_M, BLOCK_K)
        b = _operand(right, at, column, depth, width, RIGHT_TURNED, BLOCK_K, BLOCK_N)
        total = tl.dot(a, b, total, input_precision="ieee")
    store_tile(parts + split.to(tl.int64) * height * width, row, column, height, width, total)
