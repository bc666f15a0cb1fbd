"""Lengths and angles of rows, with a short backward pass.

Autograd would take some thirty passes over (B, D) for these two formulas, which is most of a
small head's step. It still gives their second derivatives, and the compiler gets the formulas.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from largemargin._checks import is_recording
from largemargin.ops.second_derivatives import grads_by_autograd
from largemargin.ops.spec import as_divisor


class Pairs(NamedTuple):
    """Each feature against one weight row. A zero vector is perpendicular to everything."""

    dot: Tensor
    cos: Tensor
    sin: Tensor  # From the perpendicular part, since the cosine rounds to 1.
    feature_norm: Tensor
    weight_norm: Tensor


def with_length(rows: Tensor, length: float = 1.0) -> Tensor:
    """Return the rows set to ``length``. A zero row stays zero, with a zero gradient."""
    if rows.requires_grad and not is_recording():
        return _WithLength.apply(rows, length)
    return _with_length(rows, length)[0]


def measure_pairs(features: Tensor, rows: Tensor) -> Pairs:
    """Measure features (B, D) against weight rows (..., B, D)."""
    features = features if rows.ndim == 2 else features.expand_as(rows)
    if (features.requires_grad or rows.requires_grad) and not is_recording():
        return Pairs(*_MeasurePairs.apply(features, rows))
    return _measure_pairs(features, rows)[0]


def _with_length(rows: Tensor, length: float) -> tuple[Tensor, Tensor]:
    divisor = as_divisor(vector_norm(rows, dim=-1, keepdim=True))
    divisor = divisor if length == 1 else divisor / length
    return rows / divisor, divisor


def _measure_pairs(features: Tensor, rows: Tensor) -> tuple[Pairs, tuple[Tensor, ...]]:
    dot = vecdot(features, rows)
    feature_norm, weight_norm = vector_norm(features, dim=-1), vector_norm(rows, dim=-1)
    feature_divisor, weight_divisor = as_divisor(feature_norm), as_divisor(weight_norm)
    along = dot / weight_divisor
    across = features.addcmul(rows, (along / weight_divisor).unsqueeze(-1), value=-1)
    across_norm = vector_norm(across, dim=-1)
    sin = (across_norm / feature_divisor).masked_fill_(feature_norm.logical_not(), 1)
    pairs = Pairs(dot, along / feature_divisor, sin, feature_norm, weight_norm)
    return pairs, (across, across_norm, feature_divisor, weight_divisor)


class _WithLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, length: float) -> Tensor:
        scaled, divisor = _with_length(rows, length)
        ctx.save_for_backward(rows, scaled, divisor)
        ctx.length = length
        return scaled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, scaled, divisor = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *grads_by_autograd(
                lambda x: _with_length(x, ctx.length)[:1], [rows], [grad]
            ), None
        radial = (grad * scaled).sum(-1, keepdim=True)
        return grad.addcmul(scaled, radial, value=-(ctx.length**-2)).div_(divisor), None


class _MeasurePairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        pairs, (across, across_norm, *divisors) = _measure_pairs(features, rows)
        # The unit vector across the row; 0 at the poles, where every direction is alike.
        normal = across.div_(as_divisor(across_norm).unsqueeze(-1))
        ctx.save_for_backward(features, rows, pairs.cos, pairs.sin, normal, *divisors)
        ctx.set_materialize_grads(False)
        return tuple(pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        features, rows, cos, sin, normal, x_divisor, w_divisor = ctx.saved_tensors
        if torch.is_grad_enabled():
            return grads_by_autograd(
                lambda *both: _measure_pairs(*both)[0], [features, rows], grads
            )
        of_dot, of_cos, of_sin, of_feature_norm, of_weight_norm = grads
        of_angle = torch.zeros_like(cos) if of_sin is None else of_sin * cos
        if of_cos is not None:
            of_angle = of_angle.addcmul(of_cos, sin, value=-1)

        # The angle's gradient is (cos normal - sin w / |w|) / |x| in x, and -normal / |w| in w.
        turn = of_angle / x_divisor
        grad_features = normal * (turn * cos).unsqueeze(-1)
        along_row = turn.mul_(sin).div_(w_divisor)
        grad_rows = normal * of_angle.div_(w_divisor).neg_().unsqueeze(-1)
        if of_dot is not None:
            along_row.sub_(of_dot)
            grad_rows.addcmul_(features, of_dot.unsqueeze(-1))
        grad_features.addcmul_(rows, along_row.unsqueeze(-1), value=-1)
        if of_feature_norm is not None:
            grad_features.addcmul_(features, (of_feature_norm / x_divisor).unsqueeze(-1))
        if of_weight_norm is not None:
            grad_rows.addcmul_(rows, (of_weight_norm / w_divisor).unsqueeze(-1))
        return grad_features, grad_rows
