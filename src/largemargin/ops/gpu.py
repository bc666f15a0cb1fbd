"""What a GPU offers: its memory, and whether Triton's kernels can run on it."""

import contextlib
import functools
import os
import shutil
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from largemargin._torch import constant_to_compiler, on_gpu

HAS_TRITON = find_spec("triton") is not None


class Card(NamedTuple):
    memory: int
    shared_memory: int  # Bytes that one program may use.
    has_descriptors: bool  # Whether tiles are copied by the hardware's own engine.
    runs_triton: bool


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter, which is treated as the smallest card.
        return Card(8 * 2**30, 99 * 1024, False, HAS_TRITON)
    facts: Any = torch.cuda.get_device_properties(device)
    suits = torch.version.hip is None and facts.major >= 8
    shared = facts.shared_memory_per_block_optin if suits else 0
    return Card(facts.total_memory, shared, facts.major >= 9, suits and _triton_builds())


def suits_triton(tensor: Tensor) -> bool:
    """Whether the kernels are meant for this tensor: below float64, on NVIDIA's Ampere or later."""
    return on_gpu(tensor) and tensor.dtype != torch.float64 and _runs_triton(tensor.device)


def default_budget(tensor: Tensor) -> int:
    """384 MiB, or a sixteenth of a GPU's memory."""
    return _memory(tensor.device) // 16 if tensor.is_cuda else 384 * 2**20


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def next_power_of_2(value: int) -> int:
    """Triton's own goes through its compiler's wrappers, which a launch can do without."""
    return 1 << (value - 1).bit_length()


@constant_to_compiler
def _runs_triton(device: torch.device) -> bool:
    return card_of(device).runs_triton


@constant_to_compiler
def _memory(device: torch.device) -> int:
    return card_of(device).memory


def _triton_builds() -> bool:
    """Triton builds its launchers from C, which takes a compiler and Python's headers."""
    if not HAS_TRITON or not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return False
    try:
        import_module("triton.runtime").driver.active.get_current_target()
    except Exception:  # Whatever the compiler or the loader raised.
        return False
    return True
