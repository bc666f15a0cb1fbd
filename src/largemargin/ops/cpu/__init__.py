"""Kernels for the CPU: loops that Numba compiles, where PyTorch's ops would make many passes.

`launch` runs them and `numbers` is their arithmetic. Both import Numba, which takes a third of a
second, so ask `suits_kernels` first.
"""

import functools
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor, nn

from largemargin._torch import can_read, records_ops

_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


def suits_kernels(*tensors: Tensor) -> bool:
    """Whether a kernel may use these tensors' memory, behind PyTorch's back."""
    for tensor in tensors:
        if not (type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu):
            return False
        if not (tensor.dtype in _DTYPES and tensor.is_contiguous()):
            return False
    return can_read(tensors[0]) and not records_ops() and _numba_compiles()


def has_panels() -> bool:
    """Whether `panels` makes this processor's fastest products of bfloat16."""
    return _numba_compiles() and kernels("ops.cpu.panels").are_fastest()


@functools.cache
def kernels(module: str) -> ModuleType:
    """Import a module of kernels, named from the package's root."""
    return import_module(f"largemargin.{module}")


@functools.cache
def _numba_compiles() -> bool:
    try:
        return not import_module("numba").config.DISABLE_JIT
    except ImportError:  # It refuses a NumPy that is newer than itself.
        return False
