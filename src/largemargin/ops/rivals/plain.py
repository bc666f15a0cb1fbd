"""The whole (B, C) logits by ordinary autograd: for `logits`, tracers and second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._torch import is_traced
from largemargin.ops.precision import working_dtype
from largemargin.ops.products import linear
from largemargin.ops.rivals import bends, geometry
from largemargin.ops.rivals.contract import Problem, Scored, Spec, as_table, masked_labels, no_rival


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


def plain_scores(problem: Problem, spec: Spec) -> Scored:
    """The op in full precision: at these sizes, casts would cost more than they save."""
    work = working_dtype(problem.features, problem.weight)
    logits = plain_logits(problem.features, problem.weight, spec._replace(dtype=work))
    return scores_of_logits(logits, problem, spec)


def adjusted_logits(logits: Tensor, problem: Problem, spec: Spec) -> Tensor:
    """Return the logits with the rivals' bent, and the offsets added."""
    if problem.terms is not None:
        bent, _ = bends.bend(logits, problem.terms.unsqueeze(2), spec, False)
        logits = torch.where(_is_label(logits, masked_labels(problem, spec)), logits, bent)
    return logits if problem.offsets is None else logits + problem.offsets


def scores_of_logits(logits: Tensor | None, problem: Problem, spec: Spec) -> Scored:
    """Return the op's result, given the logits in the working dtype. None stands for no rivals."""
    work, labels = working_dtype(problem.features, problem.weight), masked_labels(problem, spec)
    # Widened first, or a half-precision weight's gradient would be summed in half precision.
    features, weight = problem.features.to(work), problem.weight.to(work)

    def rows_of(classes: Tensor) -> Tensor:
        return geometry.take_rows(weight, geometry.label_rows(features, weight, classes, spec))

    norm, *by_label = measures = geometry.measure(features, rows_of(labels))
    anchor = geometry.plain_logit(measures, spec.scale, spec.unit_weight).detach()
    anchor = anchor if labels.ndim == 1 else anchor[0]
    log_total = spread = torch.zeros_like(norm)
    peak = best = torch.full_like(norm, no_rival(work))
    nearest = labels.new_full((spec.top_k, norm.shape[0]), -1) if spec.top_k else None
    if logits is not None and logits.shape[1]:
        is_label, adjusted = _is_label(logits, labels), adjusted_logits(logits, problem, spec)
        rivals = adjusted.masked_fill(is_label, no_rival(work))
        if bends.is_binary(spec):
            peak, total = torch.zeros_like(norm), F.softplus(rivals, threshold=40).sum(1)
            log_total = (total + bends.LEAST_TOTAL).log()
        else:
            peak = best = rivals.detach().amax(1)
            log_total = (rivals - peak.unsqueeze(1)).exp().sum(1).log()
        if spec.smoothing:
            above = adjusted - anchor.unsqueeze(1)
            spread = above.sum(1) if problem.class_weight is None else above @ problem.class_weight
        if spec.raw_best:
            raw = logits.detach().masked_fill(is_label, no_rival(work))
            best = raw.amax(1)
        if spec.top_k:
            found, places = F.pad(raw, (0, spec.top_k), value=no_rival(work)).topk(spec.top_k)
            nearest = places.masked_fill(found == no_rival(work), -1).T
    table = as_table([peak, anchor, best, log_total, spread, norm], by_label)
    return Scored(table) if nearest is None else Scored(table, nearest, rows_of(nearest))


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    is_label = labels.unsqueeze(-1) == torch.arange(logits.shape[1], device=logits.device)
    return is_label if labels.ndim == 1 else is_label.any(0)


def _is_inference_on_few_rows(features: Tensor, weight: Tensor, work: torch.dtype) -> bool:
    """Whether it is cheaper, and as exact, to scale the logits than a copy of the weight."""
    return (
        not is_traced()
        and not torch.is_grad_enabled()
        and features.dtype == weight.dtype == work
        and features.shape[0] <= features.shape[1]
    )
