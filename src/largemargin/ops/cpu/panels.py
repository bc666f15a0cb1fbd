"""Products of bfloat16 inside a kernel, a few rows at a time, by AVX-512's ``vdpbf16ps``.

A library's product leaves memory idle, and the passes around it leave the multipliers idle. Here
the rows that those passes need arrive while the product is made.
"""

import functools
from typing import Any

import numpy as np
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

from largemargin.ops.cpu.numbers import LINE, Array, compiled, write_prefetch

# A tile's sums and one step's operands fill the 32 registers.
ROWS, _VECTORS, _LANES = 10, 2, 16
_COLUMNS = _VECTORS * _LANES
_PAIR = 4  # Bytes.
_DEPTH = 256  # Rows of a turned product's operands at a time, so that a panel stays in cache.


@functools.cache
def are_fastest() -> bool:
    """Whether Numba may use the instruction, and oneDNN has no matrix unit to beat it with."""
    return _may_use("avx512bf16") and not _may_use("amx-bf16")


def _may_use(feature: str) -> bool:
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def panels_of(right: Tensor) -> Tensor:
    """Lay out a right operand as (tiles of columns, pairs of rows, the tile's pairs of numbers)."""
    depth, width = right.shape
    whole = F.pad(right, (0, -width % _COLUMNS, 0, depth % 2))
    tiled = whole.reshape(len(whole) // 2, 2, whole.shape[1] // _COLUMNS, _COLUMNS)
    return tiled.permute(2, 0, 3, 1).contiguous().flatten(2)


@compiled
def _zeros(rows: int, columns: int, dtype: Any) -> Array:
    """Return rows of at least this length. An odd number of lines to each spreads them in cache."""
    each = LINE // np.empty(0, dtype).itemsize
    pitch = (-(-columns // each) | 1) * each
    flat = np.zeros(rows * pitch + each, dtype)
    start = -np.int64(flat.ctypes.data) % LINE // flat.itemsize
    return flat[start : start + rows * pitch].reshape(rows, pitch)


@compiled
def room_for(panels: Array) -> tuple[Array, Array]:
    """Return zeros for `ROWS` rows of the left operand, and room for their float32 product."""
    left = _zeros(ROWS, 2 * panels.shape[1], np.uint16)
    return left, _zeros(ROWS, len(panels) * _COLUMNS, np.float32)


@compiled
def span(rows: Array) -> tuple[int, int]:
    return int(np.int64(rows.ctypes.data)), rows.nbytes


@compiled
def multiply(left: Array, panels: Array, out: Array, soon: tuple[tuple[int, int], ...]) -> None:
    """Write the product, and meanwhile fetch each `span` that is needed ``soon``."""
    for tile in range(len(panels)):
        panel, sums = panels[tile], out[0, tile * _COLUMNS :]
        _tile(
            left.ctypes.data, left.strides[0], _PAIR, panel.ctypes.data, panel.strides[0],
            len(panel), sums.ctypes.data, out.strides[0], 0, soon, tile, len(panels),
        )  # fmt: skip


@compiled
def turned_product(left: Array, right: Array) -> Array:
    """Return ``left.T @ right`` in float32, with rows and columns to spare."""
    height, width = left.shape[1], right.shape[1]
    lefts = _zeros(_DEPTH // 2, height + ROWS, np.uint32)
    rights = _zeros(_DEPTH // 2, -(-width // _COLUMNS) * _COLUMNS, np.uint32)
    out = _zeros(height + ROWS, rights.shape[1], np.float32)
    across, down = -(-width // _COLUMNS), -(-height // ROWS)
    for first in range(0, len(left), _DEPTH):
        stop = first + _DEPTH
        _interleave(left[first:stop], lefts)
        pairs = _interleave(right[first:stop], rights)
        soon = span(left[stop : stop + _DEPTH]), span(right[stop : stop + _DEPTH])
        for tile in range(across * down):
            row, column = tile % down * ROWS, tile // down * _COLUMNS
            _tile(
                lefts[0, row:].ctypes.data, _PAIR, lefts.strides[0],
                rights[0, column:].ctypes.data, rights.strides[0], pairs,
                out[row, column:].ctypes.data, out.strides[0], 1, soon, tile, across * down,
            )  # fmt: skip
    return out


@compiled
def _interleave(rows: Array, out: Array) -> int:
    """Write each two rows as one of pairs, and return how many those are."""
    for r in range(0, len(rows), 2):
        for at in range(rows.shape[1]):
            second = np.uint32(rows[r + 1, at]) if r + 1 < len(rows) else np.uint32(0)
            out[r // 2, at] = np.uint32(rows[r, at]) | np.uint32(second << 16)
    return (len(rows) + 1) // 2


@intrinsic
def _tile(
    _: Any, left: Any, pitch: Any, step: Any, right: Any, right_step: Any, pairs: Any, out: Any,
    out_pitch: Any, adds: Any, soon: Any, tile: Any, tiles: Any,
) -> Any:  # fmt: skip
    """Write or add a product of `ROWS` by `_COLUMNS`.

    A pitch is the bytes from one row to the next, and a step those to the next pair to be summed.
    Each step fetches its part of the spans that are needed ``soon``, as bursts would stall it.
    """

    def generate(context: Any, caller: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = ir.Function(caller.module, kind, caller.module.get_unique_name("tile"))
        function.linkage = "internal"
        for attribute in ("noinline", "optsize"):  # Unrolled, its loop runs out of registers.
            function.attributes.add(attribute)
        _write_tile(ir.IRBuilder(function.append_basic_block()), *function.args)
        caller.call(function, values)

    return types.void(*[types.int64] * 9, soon, types.int64, types.int64), generate


def _write_tile(builder: Any, *arguments: Any) -> None:
    left, pitch, step, right, right_step, pairs, out, out_pitch, adds, soon, tile, tiles = arguments
    pair, line = ir.IntType(32), pitch.type(LINE)
    vector, sums = ir.VectorType(pair, _LANES), ir.VectorType(ir.FloatType(), _LANES)

    def at(kind: Any, start: Any, *moves: tuple[Any, Any]) -> Any:
        place = builder.inttoptr(start, ir.IntType(8).as_pointer())
        for size, count in moves:
            count = size.type(count) if isinstance(count, int) else count
            place = builder.gep(place, [builder.mul(size, count)])
        return builder.bitcast(place, kind.as_pointer())

    places = {
        (row, column): at(sums, out, (out_pitch, row), (line, column))
        for row, column in np.ndindex(ROWS, _VECTORS)
    }
    totals = {key: cgutils.alloca_once_value(builder, sums(None)) for key in places}
    with builder.if_then(cgutils.is_true(builder, adds)):
        for key, place in places.items():
            builder.store(builder.load(place), totals[key])
    steps, done = builder.add(builder.mul(tiles, pairs), pairs.type(1)), builder.mul(tile, pairs)
    spans = [cgutils.unpack_tuple(builder, one) for one in cgutils.unpack_tuple(builder, soon)]
    paces = [(start, builder.udiv(builder.add(size, steps), steps)) for start, size in spans]
    with cgutils.for_range(builder, pairs) as loop:
        for start, pace in paces:
            write_prefetch(builder, at(ir.IntType(8), start, (pace, done), (pace, loop.index)))
        for (row, column), total in totals.items():
            one = builder.load(at(pair, left, (pitch, row), (step, loop.index)))
            first = builder.insert_element(vector(None), one, pair(0))
            every = builder.shuffle_vector(first, first, vector(None))
            many = at(vector, right, (right_step, loop.index), (line, column))
            operands = [builder.load(total), builder.load(many, align=2), every]
            builder.store(_add_products(builder, *operands), total)
    for key, place in places.items():
        builder.store(builder.load(totals[key]), place)
    builder.ret_void()


def _add_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add to each sum the two products of its pair on the left with its pair on the right."""
    kind = ir.FunctionType(sums.type, [sums.type, left.type, right.type])
    add = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(add, [sums, left, right])
