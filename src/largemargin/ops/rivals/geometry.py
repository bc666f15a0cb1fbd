"""Lengths and angles of rows, as formulas and with short backward passes.

A zero feature has no direction and gets no gradient through one. A zero weight row is divided by
1, so that it moves towards its features as a row of ``nn.Linear`` would.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._torch import is_exported, is_traced, on_gpu
from largemargin.ops.rivals.contract import Scores, Spec, rows_of
from largemargin.ops.second_derivatives import grads_by_autograd


class Measures(NamedTuple):
    """Features (B, D) against weight rows (..., B, D): `Scores`' fields of the same names."""

    feature_norm: Tensor
    dot: Tensor
    cos: Tensor
    sin: Tensor
    weight_norm: Tensor


def feature_divisor(norm: Tensor) -> Tensor:
    return norm.masked_fill(norm == 0, torch.inf)


def weight_divisor(norm: Tensor) -> Tensor:
    return norm.masked_fill(norm == 0, 1)


def scale_features(features: Tensor, scale: float | None) -> Tensor:
    """Return the features whose products with the (unit) weights are the plain logits."""
    return features if scale is None else _with_length(features, scale, torch.inf)


def unit_rows(weight: Tensor) -> Tensor:
    return _with_length(weight, 1.0, 1.0)


def plain_logit(of: Measures | Scores, scale: Tensor | float | None, unit_weight: bool) -> Tensor:
    """Return the labels' margin-free logits."""
    if scale is None:
        return of.dot / weight_divisor(of.weight_norm) if unit_weight else of.dot
    return scale * (of.cos if unit_weight else of.dot / feature_divisor(of.feature_norm))


def take_rows(weight: Tensor, index: Tensor) -> Tensor:
    """Return ``weight[index]``; zeros from a shard without classes."""
    if weight.shape[0] == 0:
        return weight.new_zeros(*index.shape, weight.shape[1]) + weight.sum()
    return weight.index_select(0, index.flatten()).view(*index.shape, weight.shape[1])


def label_rows(features: Tensor, weight: Tensor, labels: Tensor, spec: Spec) -> Tensor:
    """Return the index of each label's row: of sub-centres, the first with the largest logit."""
    classes = labels.clamp_min(0)
    if spec.sub_centers == 1:
        return classes
    centres = take_rows(weight.detach(), rows_of(classes, spec.sub_centers)).to(features.dtype)
    dots = (features.detach().unsqueeze(-2) * centres).sum(-1)
    if spec.unit_weight:
        dots = dots / weight_divisor(vector_norm(centres, dim=-1))
    return classes * spec.sub_centers + dots.argmax(-1)


def measure(features: Tensor, rows: Tensor) -> Measures:
    """Return the measures. Differentiable."""
    if torch.compiler.is_compiling() and on_gpu(features) and not is_exported():
        # Triton 3.6 crashes on the kernel that Inductor makes of the formula.
        return Measures(*_measure_op(features, rows))
    return _measure(features, rows)


def measure_backward(
    features: Tensor, rows: Tensor, measures: Measures, grads: Measures
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the features and the rows, in a third of autograd's passes."""
    x_divisor = feature_divisor(measures.feature_norm)
    w_divisor = weight_divisor(measures.weight_norm)
    across = _across(features, rows, measures.dot, w_divisor)
    # At the poles every direction is alike, and the angle's gradient counts as 0.
    length = feature_divisor(vector_norm(across, dim=-1))
    normal = across.div_(length.unsqueeze(-1))
    of_angle = (grads.sin * measures.cos).addcmul_(grads.cos, measures.sin, value=-1)
    # The angle's gradient is (cos normal - sin w / |w|) / |x| in x, and -normal / |w| in w.
    turn = of_angle / x_divisor
    grad_features = normal * (turn * measures.cos).unsqueeze(-1)
    along_row = grads.dot.addcmul(turn, measures.sin / w_divisor, value=-1)
    grad_features.addcmul_(rows, along_row.unsqueeze(-1))
    grad_features = grad_features if rows.ndim == 2 else grad_features.sum(0)
    grad_features.addcmul_(features, (grads.feature_norm / x_divisor).unsqueeze(-1))
    grad_rows = normal.mul_(of_angle.div_(w_divisor).neg_().unsqueeze(-1))
    grad_rows.addcmul_(features, grads.dot.unsqueeze(-1))
    return grad_features, grad_rows.addcmul_(rows, (grads.weight_norm / w_divisor).unsqueeze(-1))


def _across(features: Tensor, rows: Tensor, dot: Tensor, divisor: Tensor) -> Tensor:
    """The part of each feature that is perpendicular to its row."""
    return features.addcmul(rows, (dot / divisor / -divisor).unsqueeze(-1))


def _measure(features: Tensor, rows: Tensor) -> Measures:
    dot = (features * rows).sum(-1)
    feature_norm, weight_norm = vector_norm(features, dim=-1), vector_norm(rows, dim=-1)
    x_divisor, w_divisor = feature_divisor(feature_norm), weight_divisor(weight_norm)
    sin = vector_norm(_across(features, rows, dot, w_divisor), dim=-1) / x_divisor
    sin = sin.masked_fill(feature_norm == 0, 1)
    return Measures(feature_norm, dot, dot / w_divisor / x_divisor, sin, weight_norm)


@torch.library.custom_op("largemargin::measure", mutates_args=())
def _measure_op(features: Tensor, rows: Tensor) -> list[Tensor]:
    return [measure.contiguous() for measure in _measure(features, rows)]


@torch.library.custom_op("largemargin::measure_backward", mutates_args=())
def _measure_backward_op(saved: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    results = measure_backward(saved[0], saved[1], Measures(*saved[2:]), Measures(*grads))
    return [result.contiguous() for result in results]


_measure_op.register_fake(
    lambda features, rows: [x.new_empty(x.shape[:-1]) for x in (features, rows, rows, rows, rows)]
)
_measure_backward_op.register_fake(lambda saved, grads: [x.new_empty(x.shape) for x in saved[:2]])
_measure_op.register_autograd(
    lambda ctx, grads: tuple(_measure_backward_op(list(ctx.saved_tensors), grads)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


def _with_length(rows: Tensor, length: float, zero_divisor: float) -> Tensor:
    if rows.requires_grad and torch.is_grad_enabled() and not is_traced():
        return _WithLength.apply(rows, length, zero_divisor)
    return rows / _divisor(rows, length, zero_divisor)


def _divisor(rows: Tensor, length: float, zero_divisor: float) -> Tensor:
    norm = vector_norm(rows, dim=-1, keepdim=True)
    divisor = norm.masked_fill(norm == 0, zero_divisor)
    return divisor if length == 1 else divisor / length


class _WithLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *settings: float) -> Tensor:
        divisor = _divisor(rows, *settings)
        scaled = rows / divisor
        ctx.save_for_backward(rows, scaled, divisor)
        ctx.settings = settings
        return scaled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, scaled, divisor = ctx.saved_tensors
        if torch.is_grad_enabled():
            (out,) = grads_by_autograd(lambda x: [x / _divisor(x, *ctx.settings)], [rows], [grad])
        else:
            radial = (grad * scaled).sum(-1, keepdim=True)
            out = grad.addcmul(scaled, radial, value=-(ctx.settings[0] ** -2)).div_(divisor)
        return out, None, None
