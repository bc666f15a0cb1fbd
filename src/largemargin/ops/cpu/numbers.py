"""The arithmetic of the CPU's kernels, written so that the compiler can vectorise their loops.

Numba widens whatever meets a Python number to 64 bits, hence the casts.
"""

import math
from typing import Annotated, Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from numpy import float32, int32, uint32

Array = Any
Vector = Annotated[Any, "or empty"]
Matrix = Annotated[Any, "or without rows"]
AXES: dict[Any, int] = {Vector: 1, Matrix: 2}
Part = tuple[int, int]  # Which of how many.

LINE, _PAGE = 64, 4096
_STRICT: Any = {"error_model": "numpy", "fastmath": {"contract"}, "forceinline": True}
_LOWEST_EXPONENT = math.log(np.finfo(float32).tiny)
_ROUNDER = 1.5 * 2**23  # Adding it leaves a float32 no fraction, and its integer in the low bits.
_LOG_2 = math.log(2)
_LOG_2_START = round(_LOG_2 * 2**12) / 2**12  # Its multiples are exact.
_TAYLOR = tuple(float32(1 / math.factorial(power)) for power in range(7, -1, -1))
_SHORT_TAYLOR = _TAYLOR[-5:]

compiled = numba.njit(**_STRICT, no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Only sums may be reordered. No flag lets the compiler assume that a number is finite.
_summing = numba.njit(**_STRICT | {"fastmath": {"contract", "reassoc"}}, no_cpython_wrapper=True)


def _by_type(choose: Any) -> Any:
    """Make a function for kernels, whose code ``choose`` picks from its arguments' types."""
    overload(choose, jit_options=_STRICT, strict=False)(lambda *kinds: choose(*kinds))
    return choose


@compiled
def share(part: Part, count: int) -> range:
    return range(count * part[0] // part[1], count * (part[0] + 1) // part[1])


@compiled
def read_ahead(row: Array) -> None:
    """Ask for the memory a page further on, where the processor's own guesses stop."""
    for offset in range(_PAGE, _PAGE + row.nbytes, LINE):
        _prefetch(np.int64(row.ctypes.data) + offset)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write_prefetch(builder, builder.inttoptr(values[0], ir.IntType(8).as_pointer()))

    return types.void(types.int64), generate


def write_prefetch(builder: Any, pointer: Any) -> None:
    """It never faults, whatever the address."""
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    builder.call(prefetch, [pointer, word(0), word(2), word(1)])  # Data, to be read soon.


@_by_type
def widened(value: Any) -> Any:
    """An array's element as a float."""
    if value == types.uint16:
        return lambda value: uint32(uint32(value) << 16).view(float32)
    return lambda value: value


@_by_type
def rounded(value: Any, array: Any) -> Any:
    """The nearest element for this array, or the even one of two."""
    if array.dtype == types.uint16:
        return lambda value, array: _upper_half(value, 0x7FFF + (_bits(value) >> 16 & 1))
    return lambda value, array: value


@_by_type
def converted(value: Any, array: Any) -> Any:
    """An element of one array as one of this array."""
    if value == array.dtype:
        return lambda value, array: value
    return lambda value, array: rounded(widened(value), array)


@_by_type
def rounded_at_random(value: Any, noise: Any, array: Any) -> Any:
    """See `largemargin.optim._rounding`. The low 16 bits of the noise count."""
    if array.dtype == types.uint16:
        return lambda value, noise, array: _upper_half(value, noise & 0xFFFF)
    return lambda value, noise, array: value


@compiled
def _bits(value: Any) -> Any:
    return float32(value).view(uint32)


@compiled
def _upper_half(value: Any, carry: Any) -> Any:
    # A NaN's low bits could carry into its sign.
    return np.uint16(uint32(_bits(value) + carry) >> 16 if value == value else 0x7FC0)


@_by_type
def like(number: Any, value: Any) -> Any:
    """The number, in the precision of the value."""
    return (lambda number, value: float32(number)) if value == types.float32 else _as_float64


def _as_float64(number: Any, value: Any) -> float:
    return float(number)


@_summing
def dot(left: Array, right: Array) -> Any:
    total = like(0, widened(right[0]))
    for at in range(len(right)):
        total += widened(left[at]) * widened(right[at])
    return total


@_summing
def distance(left: Array, right: Array, factor: Any) -> Any:
    """The length of ``left - factor * right``."""
    squares = like(0, factor)
    for at in range(len(left)):
        difference = _less(left[at], right[at], factor)
        squares += difference * difference
    return np.sqrt(squares)


@compiled
def _less(left: Any, right: Any, factor: Any) -> Any:
    return left - factor * right


@_summing
def total(values: Array, origin: Any, weights: Array) -> float:
    """The sum of ``(values - origin) * weights``, in float64. No weights are ones."""
    result = 0.0
    for at in range(len(values)):
        result += (np.float64(values[at]) - origin) * (weights[at] if len(weights) else 1.0)
    return result


@compiled
def divisor(norm: Any, instead_of_zero: float) -> Any:
    return norm if norm != 0 else like(instead_of_zero, norm)


@_by_type
def normal(value: Any) -> Any:
    """The value, or 0 if it is subnormal: those slow a CPU's products."""
    tiny = np.finfo(value.name).tiny
    return lambda value: like(0, value) if abs(value) < tiny else value


@_by_type
def largest(values: Any) -> Any:
    """The maximum of a vector. A NaN may be passed over."""
    return _largest_float32 if values.dtype == types.float32 else lambda values: values.max()


def _largest_float32(values: Array) -> Any:
    best = _ordered(float32(-np.inf).view(int32))
    for at in range(len(values)):
        best = max(best, _ordered(float32(values[at]).view(int32)))
    return int32(_ordered(best)).view(float32)


@compiled
def _ordered(bits: Any) -> Any:
    """Turn a float's bits into an integer that compares as the float does, or back."""
    return int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@_by_type
def exp(value: Any) -> Any:
    """For values up to 88. A float32 result below 1e-38 is 0."""
    if value == types.float32:
        return lambda value: _exp_float32(value, _TAYLOR)
    return lambda value: np.exp(value)


@_by_type
def exp_for(value: Any, array: Any) -> Any:
    """`exp`, to a fortieth of the rounding that this array's elements have."""
    if array.dtype == types.uint16:
        return lambda value, array: _exp_float32(value, _SHORT_TAYLOR)
    return lambda value, array: exp(value)


@compiled
def _exp_float32(value: Any, terms: Any) -> Any:
    # 2^n exp(rest), where the rest is at most log(2) / 2 and its series ends within rounding.
    shifted = value * float32(1 / _LOG_2) + float32(_ROUNDER)
    n = shifted - float32(_ROUNDER)
    rest = value - n * float32(_LOG_2_START) - n * float32(_LOG_2 - _LOG_2_START)
    series = terms[0]
    for term in terms[1:]:
        series = series * rest + term
    power = uint32((_bits(shifted) + 127) << 23).view(float32)
    return float32(0) if value < float32(_LOWEST_EXPONENT) else series * power
