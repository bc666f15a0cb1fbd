"""From a row's scores to its margined logit and its loss. All of it is O(B) ordinary autograd."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._batch import Labels
from largemargin._options import Options, Progress
from largemargin._scores import Scores
from largemargin.margins import Margin, Target
from largemargin.margins._target import Geometry
from largemargin.stats import Record


class Margined(NamedTuple):
    logit: Tensor  # The label's logit, with the margin.
    strength: Tensor | float  # Alpha, times the warm-up.
    target: Target


class Outcome(NamedTuple):
    value: Tensor  # The loss, or the logits.
    state: Tensor | None  # The margin's statistics after this batch.
    record: Record | None  # What `head.stats` needs; None in eval mode.


def apply_margin(
    margin: Margin,
    geometry: Geometry,
    log_odds: Tensor | None,
    num_scored: int,
    labels: Labels,
    progress: Progress,
) -> Margined:
    """Return the labels' margined logits. ``log_odds`` may be None in eval mode."""
    plain, (training, step, state, class_sizes) = geometry.plain, progress
    if state is not None and training:
        # Mixed rows have two labels, but their feature counts once.
        norm, counted = (
            torch.atleast_2d(rows) for rows in (geometry.feature_norm.detach(), labels.counted)
        )
        state = margin.next_state(state, (norm * counted).amax(0), counted.any(0))
    warmup = None
    if margin.warmup_steps and training:
        assert step is not None
        warmup = (step.to(plain.dtype) / margin.warmup_steps).clamp_max(1)

    def look_up(name: str) -> "Tensor | float":  # Quoted, for torch 2.9's compiler.
        if name in class_sizes:
            return class_sizes[name][labels.safe].to(plain.dtype)
        return getattr(margin, name)

    target = Target(geometry, look_up, warmup, state, training)
    alpha = margin._alpha(log_odds, num_scored, step, training)
    strength = alpha if warmup is None else alpha * warmup
    if margin._is_identity() or (isinstance(alpha, float) and alpha == 0):
        return Margined(plain, strength, target)

    logit = margin.apply(target) * (geometry.feature_norm if margin.scale is None else margin.scale)
    if not margin.normalize_weight:
        logit = logit * geometry.weight_norm
    blend = alpha if target._warmed_up else strength
    if isinstance(blend, Tensor):
        logit = plain.lerp(logit, blend.to(plain.dtype))
    elif blend != 1:
        logit = plain.lerp(logit, blend)
    if margin.detach_margin:
        logit = logit.detach() + (plain - plain.detach())
    return Margined(logit, strength, target)


def record_of(
    geometry: Geometry, log_odds: Tensor, margined: Margined, labels: Labels, shares: Tensor | None
) -> Record:
    return Record(
        labels.counted if shares is None else labels.counted * shares.detach(),
        margined.strength,
        log_odds,
        geometry.cos.detach(),
        geometry.feature_norm.detach(),
    )


def loss_from_scores(
    scores: Scores, labels: Labels, share: Tensor | None, options: Options, progress: Progress
) -> Outcome:
    """Return the reduced loss; with ``reduction="none"`` its shape is (B,)."""
    geometry, rivals, shares = scores.geometry, scores.rivals, None
    if share is not None:
        shares = torch.stack([1 - share, share])
        # The op left out both labels, but each is an ordinary rival of the other.
        other_is_rival = labels.counted.flip(0) & (labels.masked[0] != labels.masked[1])
        rivals = torch.where(other_is_rival, rivals.logaddexp(geometry.plain.flip(0)), rivals)
    log_odds = geometry.plain.detach() - rivals.detach()
    margined = apply_margin(options.margin, geometry, log_odds, scores.num_scored, labels, progress)
    losses, weights = _row_losses(scores, rivals, margined, labels, options)
    if shares is not None:
        losses = losses * shares
    return Outcome(
        _reduce(losses, weights, options.reduction),
        margined.target.state,
        record_of(geometry, log_odds, margined, labels, shares) if progress.training else None,
    )


def _row_losses(
    scores: Scores, rivals: Tensor, margined: Margined, labels: Labels, options: Options
) -> tuple[Tensor, Tensor | None]:
    """Return each label's loss, and its weight in the mean, or None if all weigh the same."""
    logit, smoothing = margined.logit, options.label_smoothing
    # Past 40, softplus is the identity even in float64.
    losses = surprise = F.softplus(rivals - logit, threshold=40)
    if smoothing:
        losses = losses * (1 - smoothing)
    if (penalty := options.margin.penalty(margined.target)) is not None:
        losses = losses + penalty
    weights = labels.counted
    if options.class_weight is not None:
        weights = weights * options.class_weight[labels.safe].to(losses.dtype)
        losses = losses * weights
    if scores.weight_sum is not None:
        logit_sum = scores.logit_sum + weights * (logit - scores.geometry.plain)
        all_classes = scores.weight_sum * (logit + surprise) - logit_sum
        losses = losses + all_classes * (smoothing / scores.num_scored)
    if labels.all_count:
        return losses, None if options.class_weight is None else weights
    return torch.where(labels.counted, losses, 0), weights


def _reduce(losses: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return losses if losses.ndim == 1 else losses.sum(0)
    if reduction == "sum":
        return losses.sum()
    if weights is None:
        means = losses.mean(-1)
    else:
        total = weights.sum(-1)
        means = losses.sum(-1) / total.masked_fill(total == 0, 1)
    return means if losses.ndim == 1 else means.sum()
