"""Triton's interpreter, made to stand in for a GPU."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def mend_bfloat16(monkeypatch):
    """It multiplies bfloat16's raw bits and truncates casts; a GPU does neither."""
    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def mended_dot(self, left, right, *rest):
        return dot(self, _widen(left), _widen(right), *rest)

    def mended_cast(self, source, dtype):
        if source.dtype.scalar == tl.float32 and dtype.scalar == tl.bfloat16:
            rounded = torch.from_numpy(source.data.copy()).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, _widen(source), dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", mended_dot)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", mended_cast)


def patch_once_a_launch(monkeypatch):
    """It patches the language anew at every call of a helper, which is most of its time."""
    launch, call, patched = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def fresh_launch(self, *arguments, **keywords):
        patched.clear()
        return launch(self, *arguments, **keywords)

    def quick_call(self, *arguments, **keywords):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **keywords)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    monkeypatch.setattr(GridExecutor, "__call__", fresh_launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)


def use_tensors_in_place(monkeypatch):
    """Its copy to the host takes time and leaves storages in garbage cycles. A GPU's does not."""
    monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda self, *given: given)
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda self, *given: None)
