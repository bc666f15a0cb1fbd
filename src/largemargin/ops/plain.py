"""The whole (B, C) logits by ordinary autograd: for `logits`, and the op on small heads."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._checks import is_recording
from largemargin.ops.geometry import with_length
from largemargin.ops.products import linear
from largemargin.ops.spec import Problem, Rivals, Spec, as_divisor, gather_rows, no_rival


def plain_logits(
    features: Tensor, weight: Tensor, unit_weight: bool, sub_centers: int, dtype: torch.dtype
) -> Tensor:
    """Return the margin-free logits (B, C), computed in ``dtype``."""
    if unit_weight and _is_inference_on_few_rows(features, weight, dtype):
        logits = linear(features, weight).div_(as_divisor(vector_norm(weight, dim=1)))
    else:
        weight = with_length(weight.to(features.dtype)) if unit_weight else weight
        logits = linear(features.to(dtype), weight.to(dtype))
    if sub_centers == 1:
        return logits
    return logits.unflatten(1, (weight.shape[0] // sub_centers, sub_centers)).max(2).values


def _is_inference_on_few_rows(features: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is cheaper, and as exact, to scale the logits than a copy of the weight."""
    return (
        not is_recording()
        and not torch.is_grad_enabled()
        and features.dtype == weight.dtype == dtype
        and features.shape[0] <= features.shape[1]
    )


def rivals_of_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's log-sum-exp over the classes that are not its labels."""
    is_label = labels.unsqueeze(-1) == torch.arange(logits.shape[1], device=logits.device)
    if labels.ndim == 2:
        is_label = is_label.any(0)
    if logits.shape[1] == 0:
        return logits.sum(1) + no_rival(logits.dtype)
    return logits.masked_fill(is_label, no_rival(logits.dtype)).logsumexp(1)


def plain_rivals(problem: Problem, spec: Spec) -> Rivals:
    """The rivals op in full precision: at these sizes, casts would cost more than they save."""
    features, weight, labels, sum_weight = problem
    weight = weight.to(features.dtype)
    logits = plain_logits(features, weight, spec.unit_weight, spec.sub_centers, features.dtype)
    return Rivals(
        rivals_of_logits(logits, labels),
        logits.new_zeros(logits.shape[0]) if sum_weight is None else logits @ sum_weight,
        gather_rows(weight, labels, spec.sub_centers),
    )
