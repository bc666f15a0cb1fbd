"""Which dtype each part of a call runs in."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor


def working_dtype(first: Tensor, second: Tensor | None = None) -> torch.dtype:
    """The dtype of everything but the products: never below float32."""
    wide = first.dtype == torch.float64 or (second is not None and second.dtype == torch.float64)
    return torch.float64 if wide else torch.float32


def product_dtype(features: Tensor, weight: Tensor) -> torch.dtype:
    """The precision that the user asked for, by autocast or by the tensors' own dtypes."""
    dtype = features.dtype
    dtype = dtype if dtype == weight.dtype else torch.promote_types(dtype, weight.dtype)
    if dtype != torch.float64 and _autocast_is_on(weight):
        return torch.get_autocast_dtype(weight.device.type)
    return dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    if _autocast_is_on(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def _autocast_is_on(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
