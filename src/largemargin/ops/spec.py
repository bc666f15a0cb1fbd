"""What every back end of the rivals op is told, and what it returns."""

import contextlib
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "plain", "blocked", "triton")

Layout = tuple[tuple[int | torch.SymInt, ...], torch.dtype]


class Spec(NamedTuple):
    """The settings of one call of the rivals op."""

    backend: str
    unit_weight: bool  # Score against weight rows of length 1.
    sub_centers: int
    dtype: torch.dtype  # The precision that the user chose for the products.
    budget: int  # Bytes allowed for everything that grows with B x C.
    keep: bool  # Whether a backward pass may follow, so that keeping scores can pay.


class Rivals(NamedTuple):
    """The op's result, in float32 or better."""

    log_sum_exp: Tensor  # (B,), over the classes that are not the row's labels; see `no_rival`.
    logit_sum: Tensor  # (B,), over all classes, weighted by `sum_weight`; zeros without it.
    rows: Tensor  # (*labels.shape, D), or (*labels.shape, K, D): the labels' weights.


class Problem(NamedTuple):
    """The tensors of one call of the rivals op."""

    features: Tensor  # (B, D), float32 or float64, already scaled.
    weight: Tensor  # (C * K, D), any floating dtype.
    labels: Tensor  # (B,) or (2, B), int64; -1 where there is nothing to mask.
    sum_weight: Tensor | None  # (C,), like the features.


def no_rival(dtype: torch.dtype) -> float:
    """The log-sum-exp of no classes. Finite, because -inf makes NaN gradients downstream."""
    return torch.finfo(dtype).min


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype of everything but the products: never below float32."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def product_dtype(features: Tensor, weight: Tensor) -> torch.dtype:
    """The precision that the user asked for, by autocast or by the tensors' own dtypes."""
    dtype = torch.promote_types(features.dtype, weight.dtype)
    if dtype != torch.float64 and _autocast_is_on(weight):
        return torch.get_autocast_dtype(weight.device.type)
    return dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    if _autocast_is_on(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def _autocast_is_on(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def default_budget(device: torch.device) -> int:
    """384 MiB, or a sixteenth of a GPU's memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 16
    return 384 * 2**20


def as_divisor(norm: Tensor) -> Tensor:
    """Return norms with 0 made infinite: a zero vector divided by it is 0, with gradient 0."""
    return torch.threshold(norm, 0, torch.inf)


def rows_of(classes: Tensor, sub_centers: int) -> Tensor:
    """Return the weight rows of ``classes``; sub-centres add a last axis."""
    if sub_centers == 1:
        return classes
    return classes.unsqueeze(-1) * sub_centers + torch.arange(sub_centers, device=classes.device)


def gather_rows(weight: Tensor, labels: Tensor, sub_centers: int) -> Tensor:
    """Return the labels' weight rows. A label of -1 gets class 0's, which callers ignore."""
    index = rows_of(labels.relu(), sub_centers)
    if weight.shape[0] == 0:  # A shard can be empty.
        return weight.new_zeros(*index.shape, weight.shape[1])
    if index.ndim == 1:
        return weight.index_select(0, index)
    return weight.index_select(0, index.flatten()).unflatten(0, index.shape)
