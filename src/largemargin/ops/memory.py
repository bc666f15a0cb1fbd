"""Large CPU buffers without their page faults, which would take a fifth of a step."""

import functools
import math
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 2**22
_ALIGNMENT = 64
_BELOW_GLIBCS_LIMIT = 2**25 - 2**16
# For each weight, the buffers that its last step has finished with. They go when the weight does.
_SPARE: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Any]]
_SPARE = weakref.WeakKeyDictionary()


@functools.cache
def keep_freed_blocks() -> None:
    """Spare page faults to the results of ops that take no ``out``, such as oneDNN's products.

    glibc hands freed memory back to the system beyond twice the largest block, of up to 32 MiB,
    that the process has ever freed (see mallopt(3)). This block is never touched.
    """
    np.empty(_BELOW_GLIBCS_LIMIT, dtype=np.uint8)


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor that is quick to touch for the first time."""
    return _allocate(shape, dtype, device, {}, "")


def step_buffer(
    weight: Tensor, role: Hashable, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Return an uninitialised tensor, in the memory that last had this role for this weight.

    Memory is used again only once no tensor refers to it, as in a GPU's caching allocator.
    """
    if not weight.is_cpu:
        return weight.new_empty(shape, dtype=dtype)
    keep_freed_blocks()
    spare = _SPARE.setdefault(weight.untyped_storage(), {})
    return _allocate(shape, dtype, weight.device, spare, role)


def is_large(tensor: Tensor) -> bool:
    """Whether a tensor of this size is worth a `step_buffer`."""
    return tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES


def step_rows(weight: Tensor, index: Tensor) -> Tensor:
    """Return ``weight[index]``, as a weight that inherits the last such sample's buffers."""
    if not is_large(weight):
        return weight.index_select(0, index)
    rows = step_buffer(weight, "sample", (len(index), *weight.shape[1:]), weight.dtype)
    _SPARE[rows.untyped_storage()] = _SPARE[weight.untyped_storage()].setdefault("of samples", {})
    return torch.index_select(weight, 0, index, out=rows)


def _allocate(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    spare: dict[Hashable, np.ndarray],
    role: Hashable,
) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    memory = spare.pop(role, None)
    if device.type != "cpu" or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    if memory is None or not size + _ALIGNMENT <= len(memory) <= 2 * size:
        # NumPy asks Linux for huge pages and PyTorch does not, which costs a fault every 4 KiB.
        memory = np.empty(size + _ALIGNMENT, dtype=np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(aligned, spare.__setitem__, role, memory)
    return torch.frombuffer(aligned, dtype=dtype).view(shape).detach()
