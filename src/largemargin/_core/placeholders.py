"""Noticing when a head's tensors are given memory but no values.

Loaders build a model on the meta device, and call ``empty_like`` on whatever the checkpoint lacks.
They then initialise the layers that they know, which a head is not among. So its meta tensors
answer ``empty_like`` with their first values. What a loader assigns is never touched.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from largemargin._core.state import LIVE_HEADS
from largemargin._torch import version_of, without_torch_function


def mark(tensor: Tensor) -> None:
    if tensor.is_meta and type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = _MetaParameter if isinstance(tensor, nn.Parameter) else _MetaBuffer


def unmark(tensor: Any) -> None:
    if type(tensor) in (_MetaBuffer, _MetaParameter):
        tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor


def discards_values(convert: Callable[[Tensor], Tensor]) -> bool:
    """Whether a function for ``Module._apply`` is ``to_empty``'s, which gives no other sign."""
    # Small integers survive any cast, and chance memory will not hold these.
    values = list(random.SystemRandom().randbytes(32))
    probe = convert(torch.tensor(values, dtype=torch.int64, device="cpu"))
    return not probe.is_meta and probe.tolist() != values


def accepts_init(tensor: Tensor) -> bool:
    """Zero the tensor, unless a loader has told ``nn.init`` to leave loaded ones alone."""
    before = version_of(tensor)
    nn.init.zeros_(tensor)
    return tensor.is_inference() or version_of(tensor) != before


def _filling(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with without_torch_function():
        result = function(*args, **kwargs or {})
        if function is torch.empty_like and args and not result.is_meta:
            head: Any
            for head in LIVE_HEADS:
                for name, tensor in head._own_tensors().items():
                    if tensor is args[0]:
                        head._fill(name, result)
                        return result
    return result


class _MetaBuffer(Tensor):
    __torch_function__: Any = classmethod(_filling)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


class _MetaParameter(nn.Parameter):
    __torch_function__: Any = classmethod(_filling)

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # Loaders rebuild a parameter in its own class.
