"""Compiling a kernel for its arguments' types, and running it on PyTorch's own threads.

Numba's threads would take the cores from PyTorch's, which spin between ops. So a kernel becomes a
C function of one block of 8-byte words, and PyTorch's OpenMP runtime calls it.
"""

import ctypes
import functools
import hashlib
import inspect
import itertools
import struct
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from largemargin._torch import native_function
from largemargin.ops.cpu import numbers

_FEWEST_TO_SHARE = 2**16  # Numbers. With fewer, threads cost more than they save.
_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_SCALARS = {float: types.float64, int: types.int64, bool: types.int64, type(None): types.none}
_Variant = tuple[Any, struct.Struct]

# Of function, argument, threads and flags. Windows's runtime lacks it, so one thread works there.
_IN_PARALLEL = native_function("GOMP_parallel")
_ASK_FOR_PART = [
    ctypes.cast(native_function(name), ctypes.c_void_p).value or 0
    for name in ("omp_get_thread_num", "omp_get_num_threads")
]
if _IN_PARALLEL:
    _IN_PARALLEL.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2


class Kernel:
    """Decorates ``body(part, ...)``, which does its `numbers.share` of the rows.

    Tensors arrive as arrays, bfloat16 as its bits. Nothing checks an index. None arrives as it is,
    or as an empty array like the first if the parameter is a `numbers.Vector` or `numbers.Matrix`.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self._variants = body, dict[tuple[Any, ...], _Variant]()

    def __call__(self, size: int, *arguments: Any) -> None:
        """Run it, on all threads if a job of ``size`` numbers is worth sharing."""
        if torch.compiler.is_compiling():  # It tries every function below a break in its graph.
            return torch.compiler.disable(Kernel.__call__)(self, size, *arguments)
        threads = torch.get_num_threads() if size >= _FEWEST_TO_SHARE and _IN_PARALLEL else 1
        kinds: list[Any] = []
        words = [0, 0] if threads == 1 else [*_ASK_FOR_PART]
        for argument in arguments:
            if (kind := type(argument)) in _SCALARS:
                kinds.append(kind)
                words.append(argument or 0)
                continue
            address, shape = argument.data_ptr(), argument.shape
            if not (argument.is_cpu and argument.is_contiguous() and (address or 0 in shape)):
                raise RuntimeError("A CPU kernel needs contiguous tensors that hold values.")
            kinds.append((argument.dtype, len(shape)))
            words.append(address)
            words += shape
        key = tuple(kinds)
        function, layout = self._variants.get(key) or self._add_variant(key)
        if threads == 1:
            function.ctypes(layout.pack(*words))
        else:
            _IN_PARALLEL(function.address, layout.pack(*words), threads, 0)
        return None

    def _add_variant(self, kinds: tuple[Any, ...]) -> _Variant:
        typed, codes = list[Any](), "qq"
        _, *parameters = inspect.signature(self._body).parameters.values()
        for kind, parameter in zip(kinds, parameters, strict=True):
            if isinstance(kind, tuple):
                typed.append(types.Array(_ELEMENTS[kind[0]], kind[1], "C"))
                codes += "q" * (1 + kind[1])
            elif axes := numbers.AXES.get(parameter.annotation):
                typed.append(typed[0].copy(ndim=axes))
                codes += f"q{8 * axes}x"
            else:
                typed.append(_SCALARS[kind])
                codes += "d" if kind is float else "q"
        self._variants[kinds] = _compile(self._body, tuple(typed)), struct.Struct(codes)
        return self._variants[kinds]


@functools.cache
def _compile(body: Callable[..., None], typed: tuple[Any, ...]) -> Any:
    # Globals, as Numba cannot cache a closure. The name stands for all that the code depends on:
    # Numba watches one file only, and processes may mix up the variants that share a name.
    scope = {"__name__": __name__, "body": numbers.compiled(body), "read": _reader(typed)}
    entry = FunctionType(_entry.__code__, {**scope, "_call": _call})
    digest = hashlib.sha256(_source(inspect.getfile(body)) + repr(typed).encode()).hexdigest()
    entry.__qualname__ = f"{body.__name__}_{digest[:16]}"
    compile_ = functools.partial(numba.cfunc, types.void(types.voidptr), error_model="numpy")
    try:
        return compile_(cache=True)(entry)
    except (RuntimeError, OSError):  # There is no folder to write to, or it is full.
        return compile_()(entry)


@functools.cache
def _source(file: str) -> bytes:
    """A kernel's own file, and those of `largemargin.ops`, whose functions it may call."""
    others = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return b"".join(path.read_bytes() for path in (Path(file), *others))


def _entry(block: Any) -> None:
    thread, team, arguments = read(block)  # type: ignore[name-defined]  # noqa: F821
    # A thread has the same rows in every pass, as in PyTorch's ops, and finds them in its cache.
    part = (_call(thread), _call(team)) if team else (0, 1)
    body(part, *arguments)  # type: ignore[name-defined]  # noqa: F821


@intrinsic
def _call(_: Any, address: Any) -> Any:
    """Call the C function ``int f(void)`` at this address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.IntType(32), []).as_pointer())
        return builder.sext(builder.call(function, []), values[0].type)

    return types.int64(address), generate


def _reader(typed: tuple[Any, ...]) -> Any:
    """Return a function from the block to its first two words and the arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = itertools.count()

        def word(kind: Any) -> Any:
            start = builder.gep(values[0], [context.get_constant(types.intp, 8 * next(places))])
            return builder.load(builder.bitcast(start, context.get_value_type(kind).as_pointer()))

        def array(kind: Any) -> Any:
            data = word(types.CPointer(kind.dtype))
            shape = [word(types.intp) for _ in range(kind.ndim)]
            strides = [size := context.get_constant(types.intp, kind.dtype.bitwidth // 8)]
            for length in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], length))
            made = context.make_array(kind)(context, builder)
            return populate_array(made, data, shape, strides, size, None)._getvalue()

        first = [word(types.int64), word(types.int64)]
        found = [array(kind) if isinstance(kind, types.Array) else word(kind) for kind in typed]
        arguments = context.make_tuple(builder, signature.return_type[2], found)
        return context.make_tuple(builder, signature.return_type, [*first, arguments])

    @intrinsic
    def read(_: Any, block: Any) -> Any:
        return types.Tuple([types.int64, types.int64, types.Tuple(typed)])(block), generate

    return read
