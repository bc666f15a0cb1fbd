"""A short cut for small heads on a CPU, where the number of ops matters more than their size.

The label's dot product is read from the logits, and its gradient goes back through the same two
products as the rivals', so no row is gathered or scattered. That is exact while no length is
extreme, which Python can check here; any other batch is left to the op.
"""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin.ops.precision import without_autocast
from largemargin.ops.products import product
from largemargin.ops.rivals import geometry
from largemargin.ops.rivals.blocks import exp_, flush_subnormals_
from largemargin.ops.rivals.contract import Problem, Scored, Scores, Spec, read_table
from largemargin.ops.rivals.op import grads_by_formula, is_tiny

_MOST_LOGITS = 2**20
_MOST_WEIGHTS = 2**20
_COPIES = 4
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
        and weight.numel() <= _MOST_WEIGHTS
        and weight.itemsize >= max(features.itemsize, 4)
        and (spec.dtype != torch.bfloat16 or is_tiny(problem, spec))
    ):
        return None
    if features.dtype != weight.dtype:
        features = features.to(weight.dtype)
    norms = vector_norm(features.detach(), dim=1), vector_norm(weight.detach(), dim=1)
    shortest, longest = torch.cat(norms).aminmax()
    if not (_LENGTHS[0] < shortest.item() and longest.item() < _LENGTHS[1]):
        return None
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


class _SmallScores(torch.autograd.Function):
    # The logits are laid out (C, B): few classes would be too short a row to vectorise.

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, offsets: Tensor | None, call: Any
    ) -> tuple[Tensor, ...]:
        problem, spec, (feature_norm, norms), constants = call
        labels = problem.labels
        at_label = labels.unsqueeze(0)
        logits = product(weight, features.T)
        dot, weight_norm = logits.gather(0, at_label).squeeze_(0), norms.index_select(0, labels)
        lengths = feature_norm * weight_norm
        cos = dot / lengths
        to_logits = None  # What turns a dot product into a logit.
        if spec.scale is not None:
            to_logits = feature_norm.reciprocal().mul_(spec.scale)
        if spec.unit_weight:
            column = norms.unsqueeze(1)
            to_logits = column.reciprocal() if to_logits is None else to_logits / column
        if to_logits is not None:
            logits = logits * to_logits  # Selective checkpointing may hold on to the product.
        anchor, spread = logits.gather(0, at_label).squeeze_(0) if spec.smoothing else None, []
        shifted = logits if offsets is None else logits + offsets.unsqueeze(1)
        if anchor is not None:
            above, weights = shifted - anchor, problem.class_weight
            spread = [above.sum(0) if weights is None else weights @ above]
        shares = shifted.scatter(0, at_label, -torch.inf)
        peak = shares.amax(0)
        total = exp_(shares.sub_(peak)).sum(0)
        constants += [peak, peak if anchor is None else anchor]
        ctx.save_for_backward(
            features, weight, labels, feature_norm, weight_norm, cos, norms, lengths,
            shares, total, to_logits, None if to_logits is None else logits, offsets,
        )  # fmt: skip
        ctx.class_weight, ctx.spec = problem.class_weight, spec
        ctx.set_materialize_grads(False)
        return total.log(), feature_norm, dot, cos, weight_norm, *spread

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, spec = ctx.saved_tensors, ctx.spec
        if not torch.is_grad_enabled():
            with without_autocast(saved[1]):
                return *_backward(saved, ctx.class_weight, spec, grads, ctx.needs_input_grad), None

        def outputs(scored: Scored) -> list[Tensor]:
            s = read_table(scored.table)
            return [s.log_total, s.feature_norm, s.dot, s.cos, s.weight_norm, s.spread]

        problem = Problem(saved[0], saved[1], saved[2], ctx.class_weight, saved[-1])
        found = grads_by_formula(problem, spec, outputs, (*grads, None)[:6])
        return found[0], found[1], found[4], None


def _backward(
    saved: tuple[Any, ...],
    class_weight: Tensor | None,
    spec: Spec,
    grads: tuple[Tensor | None, ...],
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    features, weight, labels, feature_norm, weight_norm, cos, norms, lengths = saved[:8]
    shares, total, to_logits, logits, _ = saved[8:]
    of_total, of_feature_norm, of_dot, of_cos, of_weight_norm, *of_spread = grads
    grad = torch.zeros_like(shares) if of_total is None else shares * (of_total / total)
    if of_spread and of_spread[0] is not None:
        grad += of_spread[0] if class_weight is None else class_weight.outer(of_spread[0])
    grad_offsets = grad.sum(1) if needs[2] else None
    # Whatever is divided by a length L gives it the gradient -sum(grad * value) / L.
    turn = torch.zeros_like(cos) if of_cos is None else of_cos * cos
    feature_pull, label_pull, weight_pull = turn, turn, None
    if to_logits is not None:
        pulls = grad * logits
        feature_pull = turn if spec.scale is None else pulls.sum(0).add_(turn)
        weight_pull = pulls.sum(1) if spec.unit_weight and needs[1] else None
        grad.mul_(to_logits)
    if of_cos is not None:
        of_dot = of_cos / lengths if of_dot is None else of_dot.addcdiv(of_cos, lengths)
    if of_dot is not None:
        grad.scatter_add_(0, labels.unsqueeze(0), of_dot.unsqueeze(0))
    flush_subnormals_(grad)

    grad_features = grad_weight = None
    if needs[0]:
        if of_feature_norm is not None:
            feature_pull = feature_pull.addcmul(of_feature_norm, feature_norm, value=-1)
        along = (feature_pull / feature_norm).div_(feature_norm).unsqueeze_(1)
        grad_features = product(grad.T, weight).addcmul_(features, along, value=-1)
    if needs[1]:
        if of_weight_norm is not None:
            label_pull = label_pull.addcmul(of_weight_norm, weight_norm, value=-1)
        weight_pull = torch.zeros_like(norms) if weight_pull is None else weight_pull
        along = weight_pull.scatter_add_(0, labels, label_pull).div_(norms).div_(norms)
        grad_weight = product(grad, features).addcmul_(weight, along.unsqueeze_(1), value=-1)
    return grad_features, grad_weight, grad_offsets
