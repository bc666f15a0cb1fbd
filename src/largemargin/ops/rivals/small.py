"""A short cut for small heads on a CPU, where the number of ops matters more than their size.

It is the rivals op as three whole products with kernels between them. The labels are measured
against their own rows, so they lose nothing where the products are in bfloat16.
"""

from typing import Any

import torch
from torch import Tensor

from largemargin._torch import needs_formulas
from largemargin.ops import cpu
from largemargin.ops.memory import keep_freed_blocks
from largemargin.ops.precision import without_autocast
from largemargin.ops.products import product
from largemargin.ops.rivals.blocks import WEIGHT_KERNELS
from largemargin.ops.rivals.contract import (
    ANCHOR,
    LOG_TOTAL,
    PEAK,
    Problem,
    Scored,
    Scores,
    Spec,
    table_rows,
)
from largemargin.ops.rivals.op import grads_by_formula

_ROW_KERNELS = "ops.rivals.numba.row_kernels"
# Up to here whole arrays stay in the cache, and in the memory that `keep_freed_blocks` holds.
_MOST_LOGITS, MOST_WEIGHTS = 2**21, 2**22
_COPIES = 4
# With less, float32 products cost less than the casts.
_NARROW_CLASSES, _NARROW_MULTIPLICATIONS = 128, 2**22


def score_small(problem: Problem, spec: Spec) -> Scores | None:
    """Return the scores, or None if the short cut does not apply."""
    features, weight, labels = problem[:3]
    logits = features.shape[0] * weight.shape[0]
    if not (
        spec.backend == "auto"
        and spec.sub_centers == 1
        and not spec.raw_best
        and labels.ndim == 1
        and weight.is_cpu
        and not torch.compiler.is_compiling()
        and 0 < logits <= min(_MOST_LOGITS, spec.budget // (_COPIES * weight.itemsize))
        and weight.numel() <= MOST_WEIGHTS
        and weight.itemsize >= max(features.itemsize, 4)
    ):
        return None
    features = _as(weight.dtype, features).contiguous()
    if not cpu.suits_kernels(weight, features):
        return None
    keep_freed_blocks()
    constants: list[Tensor] = []
    log_total, spread, feature_norm, dot, cos, sin, weight_norm = _SmallScores.apply(
        features, weight, problem.offsets, (problem, spec, constants)
    )
    peak, anchor = constants
    return Scores(
        peak, anchor, peak, log_total, spread, feature_norm, dot, cos, lambda: sin, weight_norm
    )


class _SmallScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, offsets: Tensor | None, call: Any
    ) -> tuple[Tensor, ...]:
        problem, spec, constants = call
        labels, class_weight = problem.labels.contiguous(), _contiguous(problem.class_weight)
        dtype = spec.dtype if _narrow_pays(features, weight, spec) else weight.dtype
        left = _operand(features, spec.scale is not None, dtype)
        right = _operand(weight, spec.unit_weight, dtype)
        products = product(left, right.T)
        shares = torch.empty_like(products, dtype=weight.dtype)
        table = weight.new_empty(table_rows(labels), labels.shape[0])
        cpu.kernels(_ROW_KERNELS).score(
            shares.numel() + features.numel(), features, weight, labels, spec.ignore_index,
            products, float(spec.scale or 1), spec.scale is not None, spec.unit_weight,
            _contiguous(offsets), spec.smoothing, class_weight, shares, table,
        )  # fmt: skip
        ctx.save_for_backward(features, weight, labels, offsets, left, right, shares, table)
        ctx.class_weight, ctx.spec = class_weight, spec
        ctx.set_materialize_grads(False)
        fields = table.unbind()
        constants += fields[PEAK], fields[ANCHOR]
        return fields[LOG_TOTAL:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        features, weight, labels, offsets, *saved = ctx.saved_tensors
        problem = Problem(features, weight, labels, ctx.class_weight, offsets)
        if not (torch.is_grad_enabled() or needs_formulas()):
            run = torch.compiler.disable(_backward) if torch.compiler.is_compiling() else _backward
            with without_autocast(weight):
                return *run(problem, ctx.spec, saved, grads, ctx.needs_input_grad), None

        def outputs(scored: Scored) -> tuple[Tensor, ...]:
            return scored.table.unbind()[LOG_TOTAL:]

        with torch.enable_grad():
            found = grads_by_formula(problem, ctx.spec, outputs, grads)
        return found[0], found[1], found[4], None


def _backward(
    problem: Problem,
    spec: Spec,
    saved: list[Tensor],
    grads: tuple[Tensor | None, ...],
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    (features, weight, labels), (left, right, shares, table) = problem[:3], saved
    kernels = cpu.kernels(_ROW_KERNELS)
    of_log_total, of_spread, *of_measures = map(_contiguous, grads)

    def products_grad(scale: float, like: Tensor) -> Tensor:
        out, weights = torch.empty_like(shares, dtype=like.dtype), problem.class_weight
        kernels.products_grad(
            out.numel(), shares, table, scale, weights, of_log_total, of_spread, out
        )
        return out

    grad = products_grad(float(spec.scale or 1), left)
    grad_features = _as(weight.dtype, product(grad, right)) if needs[0] else None
    grad_weight = _as(weight.dtype, product(grad.T, left)) if needs[1] else None
    kernels.finish(
        features.numel() + weight.numel() * spec.unit_weight, features, weight, labels,
        spec.ignore_index, table, spec.scale is not None, spec.unit_weight, *of_measures,
        grad_features, grad_weight,
    )  # fmt: skip
    return grad_features, grad_weight, products_grad(1.0, weight).sum(0) if needs[2] else None


def _narrow_pays(features: Tensor, weight: Tensor, spec: Spec) -> bool:
    if spec.dtype != torch.bfloat16 or len(weight) < _NARROW_CLASSES:
        return False
    return features.numel() * len(weight) >= _NARROW_MULTIPLICATIONS


def _operand(rows: Tensor, is_unit: bool, dtype: torch.dtype) -> Tensor:
    if not is_unit:
        return _as(dtype, rows)
    unit = torch.empty_like(rows, dtype=dtype)
    cpu.kernels(WEIGHT_KERNELS).to_unit(rows.numel(), rows, unit, None)
    return unit


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # Even an idle `to` takes time.


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
