"""Which weights have an optimiser that reads a deferred gradient."""

import weakref

import torch
from torch import Tensor

# How many readers each weight has, by its id. A reader keeps its weights alive.
_COUNTS: dict[int, int] = {}


def defer_while_alive(reader: object, weight: Tensor) -> None:
    key = id(weight)
    _COUNTS[key] = _COUNTS.get(key, 0) + 1
    weakref.finalize(reader, _forget, key)


def is_deferred(weight: Tensor) -> bool:
    """Whether a backward pass from a call made now should leave the weight a deferred gradient."""
    if not _COUNTS or not (torch.is_grad_enabled() and weight.requires_grad):
        return False
    return id(weight) in _COUNTS


def _forget(key: int) -> None:
    _COUNTS[key] -= 1
    if not _COUNTS[key]:
        del _COUNTS[key]
