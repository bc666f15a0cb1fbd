"""From features and weights to the few numbers a row that a margin loss depends on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin.margins import Margin
from largemargin.margins._target import Geometry
from largemargin.ops.geometry import measure_pairs, with_length
from largemargin.ops.rivals import score_rivals
from largemargin.ops.spec import Problem, Spec, as_divisor


class Scores(NamedTuple):
    geometry: Geometry
    rivals: Tensor  # (B,): the log-sum-exp over the scored classes that are not labels.
    logit_sum: Tensor  # (B,): the class-weighted sum of plain logits, for label smoothing.
    weight_sum: Tensor | None  # The sum of those class weights; None without smoothing.
    num_scored: int  # Fewer than the head's classes when they are sampled.


def scale_features(features: Tensor, margin: Margin) -> Tensor:
    """Return the features whose products with the (unit) weights are the plain logits."""
    return features if margin.scale is None else with_length(features, margin.scale)


def score(problem: Problem, spec: Spec, margin: Margin) -> Scores:
    """Score unscaled features against every class of ``problem.weight``."""
    features, weight, labels, sum_weight = problem
    scaled = Problem(scale_features(features, margin), weight, labels, sum_weight)
    rivals, logit_sum, rows = score_rivals(scaled, spec)
    return Scores(
        measure(features, rows, margin, spec.sub_centers),
        rivals,
        logit_sum,
        None if sum_weight is None else sum_weight.sum(),
        weight.shape[0] // spec.sub_centers,
    )


def measure(features: Tensor, rows: Tensor, margin: Margin, sub_centers: int) -> Geometry:
    """Measure features (B, D) against their labels' rows (..., B, D) or (..., B, K, D)."""
    if sub_centers > 1:
        nearest = nearest_centre(features, rows, margin)
        # `take_along_dim` would tie a compiled graph to one batch size.
        index = nearest[..., None, None].expand(*nearest.shape, 1, rows.shape[-1])
        rows = rows.gather(-2, index).squeeze(-2)
    dot, cos, sin, feature_norm, weight_norm = measure_pairs(features, rows)
    if margin.scale is None:
        plain = dot / as_divisor(weight_norm) if margin.normalize_weight else dot
    else:
        plain = margin.scale * (cos if margin.normalize_weight else dot / as_divisor(feature_norm))
    return Geometry(plain, cos, sin, feature_norm, weight_norm)


def nearest_centre(features: Tensor, centres: Tensor, margin: Margin) -> Tensor:
    """Return which of its label's centres (..., B, K, D) gives each feature the largest logit."""
    centres = centres.detach()
    dots = torch.linalg.vecdot(features.detach().unsqueeze(-2), centres)
    if margin.normalize_weight:
        dots = dots / as_divisor(vector_norm(centres, dim=-1))
    return dots.argmax(-1)
