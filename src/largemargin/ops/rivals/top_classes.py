"""The best classes of each row and the softmax's denominator, a block of classes at a time."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from largemargin._torch import is_exported, is_traced
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.products import linear
from largemargin.ops.rivals.blocks import block_classes, block_dtype, exp_, inverse_norms
from largemargin.ops.rivals.contract import Spec, no_rival
from largemargin.ops.rivals.geometry import scale_features
from largemargin.ops.rivals.op import SPEC_SCHEMA, fused_backend
from largemargin.ops.selection import top_k

_TRACED_BLOCK = 2**14  # A graph cannot size its blocks by a batch that may change.
_MOST_PARTS = 16


class TopClasses(NamedTuple):
    logits: Tensor  # (B, k), best first; fewer columns if there are fewer classes.
    classes: Tensor  # (B, k)
    total: Tensor  # (B, 1): sum(exp(logit - the best logit)) over all classes.


def top_classes(
    features: Tensor, weight: Tensor, bias: Tensor | None, k: int, spec: Spec
) -> TopClasses:
    """Score ``features`` (B, D) against every class. Call it without grad or autocast."""
    if weight.shape[0] == 0:  # A shard can be empty.
        work, batch = working_dtype(features, weight), len(features)
        logits = features.new_full((batch, 1), no_rival(work), dtype=work)
        return TopClasses(logits, logits.new_zeros(batch, 1).long(), torch.zeros_like(logits))
    if torch.compiler.is_compiling() and not is_exported():
        return TopClasses(*_top_classes_op(features, weight, bias, k, *spec))
    by_kernels = not is_traced() and len(features) and fused_backend(weight, spec) == "triton"
    blocks = import_module("largemargin.ops.rivals.triton.top").blocks if by_kernels else _blocks
    parts: list[TopClasses] = []
    for part in blocks(features, weight, bias, k, spec):
        parts.append(TopClasses(*part))
        if len(parts) == _MOST_PARTS:
            parts = [merge(parts, k)]
    return merge(parts, k) if len(parts) > 1 else parts[0]


def merge(parts: list[TopClasses], k: int) -> TopClasses:
    """Combine the results for disjoint sets of classes."""
    logits = torch.cat([part.logits for part in parts], dim=1)
    best, places = logits.topk(min(k, int(logits.shape[1])))
    classes = torch.cat([part.classes for part in parts], dim=1).gather(1, places)
    peaks = torch.cat([part.logits[:, :1] for part in parts], dim=1)
    totals = torch.cat([part.total for part in parts], dim=1) * (peaks - best[:, :1]).exp()
    return TopClasses(best, classes, totals.sum(1, keepdim=True))


def _blocks(
    features: Tensor, weight: Tensor, bias: Tensor | None, k: int, spec: Spec
) -> Iterator[tuple[Tensor, ...]]:
    work, traced = working_dtype(features, weight), is_traced()
    scaled = scale_features(features.to(work), spec.scale)
    size = _TRACED_BLOCK if traced else block_classes(scaled, spec)
    cast, count = scaled.to(block_dtype(work, spec)), int(weight.shape[0]) // spec.sub_centers
    for first in range(0, count, size):
        classes = min(size, count - first)
        rows = weight[first * spec.sub_centers : (first + classes) * spec.sub_centers]
        logits = linear(cast, rows.to(cast.dtype)).to(work)
        if spec.unit_weight:
            logits *= inverse_norms(rows, work).T
        if spec.sub_centers > 1:
            logits = logits.view(logits.shape[0], classes, spec.sub_centers).amax(2)
        if bias is not None:
            logits = logits + bias[first : first + classes]
        best, places = top_k(logits, classes, k)
        shares = (logits - best[:, :1]).exp() if traced else exp_(logits.sub_(best[:, :1]))
        yield best, places + first if first else places, shares.sum(1, keepdim=True)


@torch.library.custom_op(
    "largemargin::top_classes",
    mutates_args=(),
    schema=f"(Tensor features, Tensor weight, Tensor? bias, int k, {SPEC_SCHEMA}) -> Tensor[]",
)
def _top_classes_op(
    features: Tensor, weight: Tensor, bias: Tensor | None, k: int, *spec: Any
) -> list[Tensor]:
    with without_autocast(weight):
        return [part.contiguous() for part in top_classes(features, weight, bias, k, Spec(*spec))]


@_top_classes_op.register_fake
def _top_classes_shapes(
    features: Tensor, weight: Tensor, bias: Tensor | None, k: int, *spec: Any
) -> list[Tensor]:
    work, batch = working_dtype(features, weight), features.shape[0]
    layouts = [(k, work), (k, torch.int64), (1, work)]
    return [features.new_empty(batch, columns, dtype=dtype) for columns, dtype in layouts]
