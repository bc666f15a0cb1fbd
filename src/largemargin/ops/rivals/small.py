"""A short cut for small heads on a CPU, where the number of ops matters more than their size.

The label's dot product is read from the logits, and its gradient goes back through the same two
products as the rivals', so no row is gathered or scattered. That is exact while no length is
extreme, which Python can check here; any other batch is left to the op. Where products in bfloat16
pay, the labels' rows are kept out of them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._torch import has_dispatch_mode
from largemargin.ops.columns import column_max
from largemargin.ops.memory import keep_freed_blocks
from largemargin.ops.precision import without_autocast
from largemargin.ops.products import product
from largemargin.ops.rivals import geometry
from largemargin.ops.rivals.blocks import exp_, flush_subnormals_
from largemargin.ops.rivals.contract import Problem, Scored, Scores, Spec, read_table
from largemargin.ops.rivals.op import grads_by_formula

# Up to here whole arrays stay in the cache, and in the memory that `keep_freed_blocks` holds.
_MOST_LOGITS, MOST_WEIGHTS = 2**21, 2**22
_COPIES = 4
# With less, float32 products cost less than the casts and the labels' rows.
_NARROW_CLASSES, _NARROW_MULTIPLICATIONS = 128, 2**22
_LENGTHS = (1e-9, 1e9)
# Up to here the sine follows from the cosine with at most five times its error.
_WELL_OFF_THE_POLES = 0.98


def score_small(problem: Problem, spec: Spec) -> Scores | None:
    """Return the scores, or None if the short cut does not apply. All labels must be classes."""
    features, weight, labels = problem[:3]
    logits = features.shape[0] * weight.shape[0]
    if not (
        spec.backend == "auto"
        and spec.sub_centers == 1
        and not spec.raw_best
        and labels.ndim == 1
        and weight.is_cpu
        and logits <= min(_MOST_LOGITS, spec.budget // (_COPIES * weight.itemsize))
        and weight.numel() <= MOST_WEIGHTS
        and weight.itemsize >= max(features.itemsize, 4)
    ):
        return None
    if features.dtype != weight.dtype:
        features = features.to(weight.dtype)
    norms = vector_norm(features.detach(), dim=1), vector_norm(weight.detach(), dim=1)
    shortest, longest = torch.cat(norms).aminmax()
    if not (_LENGTHS[0] < shortest.item() and longest.item() < _LENGTHS[1]):
        return None
    keep_freed_blocks()
    constants: list[Tensor] = []
    log_total, feature_norm, dot, cos, weight_norm, *spread = _SmallScores.apply(
        features, weight, problem.offsets, (problem, spec, norms, constants)
    )

    def sin() -> Tensor:
        if vector_norm(cos.detach(), torch.inf).item() < _WELL_OFF_THE_POLES:
            return cos.acos().sin()
        return geometry.measure(features, weight.index_select(0, labels)).sin

    peak, anchor = constants
    return Scores(
        peak, anchor, peak, log_total, spread[0] if spread else anchor, feature_norm,
        dot, cos, sin, weight_norm,
    )  # fmt: skip


class _Saved(NamedTuple):
    features: Tensor
    weight: Tensor
    labels: Tensor
    offsets: Tensor | None
    feature_norm: Tensor
    norms: Tensor  # Of all the weight's rows.
    weight_norm: Tensor
    lengths: Tensor  # feature_norm * weight_norm
    cos: Tensor
    shares: Tensor  # (C, B): exp(logit - peak), and 0 for the labels.
    total: Tensor
    logits: Tensor | None  # If lengths divide them.
    feature_divisor: Tensor | None
    weight_divisor: Tensor | None
    narrow_features: Tensor | None = None
    narrow_weight: Tensor | None = None
    label_rows: Tensor | None = None


class _SmallScores(torch.autograd.Function):
    # The logits are laid out (C, B): few classes would be too short a row to vectorise.

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, offsets: Tensor | None, call: Any
    ) -> tuple[Tensor, ...]:
        problem, spec, (feature_norm, norms), constants = call
        labels = problem.labels
        at_label = labels.unsqueeze(0)
        narrow: tuple[Tensor, ...] = ()
        if _narrow_pays(features, weight, spec):
            narrow = features.to(spec.dtype), weight.to(spec.dtype), weight.index_select(0, labels)
            logits = product(narrow[1], narrow[0].T).float()
            dot = (features * narrow[2]).sum(1)
        else:
            logits = product(weight, features.T)
            dot = logits.gather(0, at_label).squeeze_(0)
        if has_dispatch_mode():  # Selective checkpointing may hold on to the product.
            logits = logits.clone()
        weight_norm = norms.index_select(0, labels)
        lengths = feature_norm * weight_norm
        cos = dot / lengths
        is_divided = spec.unit_weight or spec.scale is not None
        divisors = (
            None if spec.scale is None else feature_norm / spec.scale,
            norms.unsqueeze(1) if spec.unit_weight else None,
        )
        _divide_(logits, *divisors)
        anchor, spread = logits.gather(0, at_label).squeeze_(0) if spec.smoothing else None, []
        shares = logits if offsets is None else logits + offsets.unsqueeze(1)
        if anchor is not None:
            above, weights = shares - anchor, problem.class_weight
            spread = [above.sum(0) if weights is None else weights @ above]
        if is_divided and shares is logits:
            shares = shares.scatter(0, at_label, -torch.inf)
        else:
            shares.scatter_(0, at_label, -torch.inf)
        peak = column_max(shares)
        total = exp_(shares.sub_(peak)).sum(0)
        constants += [peak, peak if anchor is None else anchor]
        ctx.save_for_backward(
            features, weight, labels, offsets, feature_norm, norms, weight_norm, lengths, cos,
            shares, total, logits if is_divided else None, *divisors, *narrow,
        )  # fmt: skip
        ctx.class_weight, ctx.spec = problem.class_weight, spec
        ctx.set_materialize_grads(False)
        return total.log(), feature_norm, dot, cos, weight_norm, *spread

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, spec = _Saved(*ctx.saved_tensors), ctx.spec
        if not torch.is_grad_enabled():
            with without_autocast(saved.weight):
                return *_backward(saved, ctx.class_weight, spec, grads, ctx.needs_input_grad), None

        def outputs(scored: Scored) -> list[Tensor]:
            s = read_table(scored.table)
            return [s.log_total, s.feature_norm, s.dot, s.cos, s.weight_norm, s.spread]

        problem = Problem(*saved[:3], ctx.class_weight, saved.offsets)
        found = grads_by_formula(problem, spec, outputs, (*grads, None)[:6])
        return found[0], found[1], found[4], None


def _backward(
    saved: _Saved,
    class_weight: Tensor | None,
    spec: Spec,
    grads: tuple[Tensor | None, ...],
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    features, weight, labels, _, feature_norm, norms, weight_norm, lengths, cos = saved[:9]
    of_total, of_feature_norm, of_dot, of_cos, of_weight_norm, *of_spread = grads
    grad = saved.shares * (0 if of_total is None else of_total / saved.total)
    if of_spread and of_spread[0] is not None:
        grad += of_spread[0] if class_weight is None else class_weight.outer(of_spread[0])
    grad_offsets = grad.sum(1) if needs[2] else None
    # Whatever is divided by a length L gives it the gradient -sum(grad * value) / L.
    turn = torch.zeros_like(cos) if of_cos is None else of_cos * cos
    feature_pull, label_pull, weight_pull = turn, turn, None
    if saved.logits is not None:
        pulls = grad * saved.logits
        feature_pull = turn if spec.scale is None else pulls.sum(0).add_(turn)
        weight_pull = pulls.sum(1) if spec.unit_weight and needs[1] else None
        _divide_(grad, saved.feature_divisor, saved.weight_divisor)
    if of_cos is not None:
        of_dot = of_cos / lengths if of_dot is None else of_dot.addcdiv(of_cos, lengths)
    rows = None if of_dot is None else saved.label_rows
    if of_dot is not None and rows is None:
        grad.scatter_add_(0, labels.unsqueeze(0), of_dot.unsqueeze(0))
    flush_subnormals_(grad)
    grad = grad if saved.narrow_weight is None else grad.to(spec.dtype)

    grad_features = grad_weight = None
    if needs[0]:
        if of_feature_norm is not None:
            feature_pull = feature_pull.addcmul(of_feature_norm, feature_norm, value=-1)
        along = (feature_pull / feature_norm).div_(feature_norm).unsqueeze_(1)
        grad_features = _times(grad.T, weight, saved.narrow_weight)
        grad_features.addcmul_(features, along, value=-1)
        if rows is not None and of_dot is not None:
            grad_features.addcmul_(rows, of_dot.unsqueeze(1))
    if needs[1]:
        if of_weight_norm is not None:
            label_pull = label_pull.addcmul(of_weight_norm, weight_norm, value=-1)
        weight_pull = torch.zeros_like(norms) if weight_pull is None else weight_pull
        along = weight_pull.scatter_add_(0, labels, label_pull).div_(norms).div_(norms)
        grad_weight = _times(grad, features, saved.narrow_features)
        grad_weight.addcmul_(weight, along.unsqueeze_(1), value=-1)
        if rows is not None and of_dot is not None:
            # With an alpha of 1, PyTorch would sort the labels first.
            grad_weight.index_add_(0, labels, features * of_dot.neg().unsqueeze_(1), alpha=-1)
    return grad_features, grad_weight, grad_offsets


def _narrow_pays(features: Tensor, weight: Tensor, spec: Spec) -> bool:
    if spec.dtype != torch.bfloat16 or len(weight) < _NARROW_CLASSES:
        return False
    return features.numel() * len(weight) >= _NARROW_MULTIPLICATIONS


def _divide_(values: Tensor, *divisors: Tensor | None) -> None:
    """Turn dot products (C, B) into logits, or the logits' gradient into theirs."""
    for divisor in divisors:
        if divisor is not None:
            values.div_(divisor)


def _times(grad: Tensor, operand: Tensor, narrow: Tensor | None) -> Tensor:
    return product(grad, operand) if narrow is None else product(grad, narrow).float()
