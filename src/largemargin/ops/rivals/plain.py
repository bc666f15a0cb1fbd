"""The whole (B, C) logits by ordinary autograd: for `logits`, tracers and second derivatives."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._torch import is_traced
from largemargin.ops.precision import working_dtype
from largemargin.ops.products import linear
from largemargin.ops.rivals import geometry
from largemargin.ops.rivals.contract import Problem, Spec, as_table, masked_labels, no_rival


def plain_logits(features: Tensor, weight: Tensor, spec: Spec) -> Tensor:
    """Return the margin-free logits (B, C), computed in ``spec.dtype``."""
    work = working_dtype(features, weight)
    if spec.scale is not None:
        features = geometry.scale_features(features.to(work), spec.scale)
    features = features.to(spec.dtype)
    if spec.unit_weight and _is_inference_on_few_rows(features, weight, work):
        logits = linear(features, weight).div_(geometry.weight_divisor(vector_norm(weight, dim=1)))
    else:
        weight = geometry.unit_rows(weight.to(work)) if spec.unit_weight else weight
        logits = linear(features, weight.to(spec.dtype))
    if spec.sub_centers == 1:
        return logits
    classes = weight.shape[0] // spec.sub_centers
    return logits.view(logits.shape[0], classes, spec.sub_centers).max(2).values


def plain_table(problem: Problem, spec: Spec) -> Tensor:
    """The op in full precision: at these sizes, casts would cost more than they save."""
    work = working_dtype(problem.features, problem.weight)
    logits = plain_logits(problem.features, problem.weight, spec._replace(dtype=work))
    return table_of_logits(logits, problem, spec)


def table_of_logits(logits: Tensor | None, problem: Problem, spec: Spec) -> Tensor:
    """Return the table, given the logits in the working dtype. None stands for no rivals."""
    work, labels = working_dtype(problem.features, problem.weight), masked_labels(problem, spec)
    features = problem.features.to(work)
    index = geometry.label_rows(features, problem.weight, labels, spec)
    # Widened first, or a half-precision weight's gradient would be summed in half precision.
    measures = geometry.measure(features, geometry.take_rows(problem.weight.to(work), index))
    norm, *by_label = measures
    anchor = geometry.plain_logit(measures, spec.scale, spec.unit_weight).detach()
    anchor = anchor if labels.ndim == 1 else anchor[0]
    log_total = spread = torch.zeros_like(norm)
    if logits is None or logits.shape[1] == 0:
        peak = torch.full_like(norm, no_rival(work))
        return as_table([peak, anchor, log_total, spread, norm], by_label)
    is_label = labels.unsqueeze(-1) == torch.arange(logits.shape[1], device=logits.device)
    rivals = logits.masked_fill(is_label if labels.ndim == 1 else is_label.any(0), no_rival(work))
    peak = rivals.detach().amax(1)
    log_total = (rivals - peak.unsqueeze(1)).exp().sum(1).log()
    if spec.smoothing:
        above = logits - anchor.unsqueeze(1)
        spread = above.sum(1) if problem.class_weight is None else above @ problem.class_weight
    return as_table([peak, anchor, log_total, spread, norm], by_label)


def _is_inference_on_few_rows(features: Tensor, weight: Tensor, work: torch.dtype) -> bool:
    """Whether it is cheaper, and as exact, to scale the logits than a copy of the weight."""
    return (
        not is_traced()
        and not torch.is_grad_enabled()
        and features.dtype == weight.dtype == work
        and features.shape[0] <= features.shape[1]
    )
