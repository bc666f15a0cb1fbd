"""Compiling a kernel for its arguments' types, and running it on PyTorch's own threads.

Numba's threads would take the cores from PyTorch's, which spin between ops. So a kernel becomes a
C function of one block of 8-byte words, and PyTorch's OpenMP runtime calls it.
"""

import ctypes
import functools
import hashlib
import inspect
import struct
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from largemargin._torch import openmp_parallel
from largemargin.ops.cpu import numbers

_NUMBERS_A_PART = 2**15  # With fewer, a thread costs more than it saves.
_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_SCALARS = {float: types.float64, int: types.int64, bool: types.int64, type(None): types.none}
_Variant = tuple[Any, struct.Struct, Any]


class Kernel:
    """Decorates ``body(part, ...)``, which does its `numbers.share` of the rows.

    Tensors arrive as arrays, bfloat16 as its bits. Nothing checks an index. None arrives as it is,
    or as an empty array like the first if the parameter is a `numbers.Vector` or `numbers.Matrix`.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self._variants = body, dict[tuple[Any, ...], _Variant]()

    def __call__(self, size: int, *arguments: Any) -> None:
        """Run it, on as many threads as a job of ``size`` numbers can use."""
        if torch.compiler.is_compiling():  # It tries every function below a break in its graph.
            return torch.compiler.disable(Kernel.__call__)(self, size, *arguments)
        threads = (
            torch.get_num_threads() if size >= 2 * _NUMBERS_A_PART and openmp_parallel() else 1
        )
        kinds: list[Any] = []
        words = [0, min(threads, size // _NUMBERS_A_PART) or 1]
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
        function, layout, words_type = self._variants.get(key := tuple(kinds)) or self._add_variant(
            key
        )
        block = words_type.from_buffer_copy(layout.pack(*words))
        if threads == 1:
            function.ctypes(block)
        else:  # The whole team: for a smaller one, the runtime would end the other threads.
            openmp_parallel()(function.address, block, threads, 0)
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
        layout = struct.Struct(codes)
        variant = _compile(self._body, tuple(typed)), layout, ctypes.c_int64 * (layout.size // 8)
        return self._variants.setdefault(kinds, variant)


@functools.cache
def _compile(body: Callable[..., None], typed: tuple[Any, ...]) -> Any:
    # Globals, as Numba cannot cache a closure. The name stands for all that the code depends on:
    # Numba watches one file only, and processes may mix up the variants that share a name.
    scope = {"__name__": __name__, "body": numbers.compiled(body), "read": _reader(typed)}
    entry = FunctionType(_entry.__code__, {**scope, "_next_part": _next_part})
    digest = hashlib.sha256(_source(inspect.getfile(body)) + repr(typed).encode()).hexdigest()
    entry.__qualname__ = f"{body.__name__}_{digest[:16]}"
    compile_ = functools.partial(numba.cfunc, types.void(types.voidptr), error_model="numpy")
    try:
        return compile_(cache=True)(entry)
    except (RuntimeError, OSError):  # There is no folder to write to, or it is full.
        return compile_()(entry)


@functools.cache
def _source(file: str) -> bytes:
    return b"".join(Path(path).read_bytes() for path in (file, numbers.__file__, __file__))


def _entry(block: Any) -> None:
    parts, arguments = read(block)  # type: ignore[name-defined]  # noqa: F821
    part = _next_part(block)
    while part < parts:
        body((part, parts), *arguments)  # type: ignore[name-defined]  # noqa: F821
        part = _next_part(block)


@intrinsic
def _next_part(_: Any, block: Any) -> Any:
    """Count the block's first word up, so that each part is done once by a team of any size."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one = context.get_constant(types.int64, 1)
        counter = builder.bitcast(values[0], one.type.as_pointer())
        return builder.atomic_rmw("add", counter, one, "monotonic")

    return types.int64(block), generate


def _reader(typed: tuple[Any, ...]) -> Any:
    """Return a function from the block to the number of parts and the arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = iter(range(1, 2**16))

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

        parts = word(types.int64)
        found = [array(kind) if isinstance(kind, types.Array) else word(kind) for kind in typed]
        arguments = context.make_tuple(builder, signature.return_type[1], found)
        return context.make_tuple(builder, signature.return_type, [parts, arguments])

    @intrinsic
    def read(_: Any, block: Any) -> Any:
        return types.Tuple([types.int64, types.Tuple(typed)])(block), generate

    return read
