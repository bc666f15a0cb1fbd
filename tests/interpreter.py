"""Triton's interpreter multiplies bfloat16's raw bits and truncates casts; a GPU does neither."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def mend_bfloat16(monkeypatch):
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
