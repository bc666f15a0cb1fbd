"""Large CPU buffers without their page faults, which would take a fifth of a step."""

import functools
import math
import weakref
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 2**22
_ALIGNMENT = 64
_BELOW_GLIBCS_LIMIT = 2**25 - 2**16
# For each weight, the buffers that its last step has finished with. They go when the weight does.
_SPARE: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, np.ndarray]]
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
