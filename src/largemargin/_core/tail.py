"""The tail: from a few numbers a row to the loss, the statistics and the head's next state.

It is one pure function of (B,) vectors in ordinary autograd, which every path calls.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._core.batch import read_labels
from largemargin._core.options import Options, scale_of
from largemargin.margins import Margin, Target
from largemargin.ops.rivals.contract import Scores
from largemargin.ops.rivals.geometry import plain_logit
from largemargin.stats import Record


class Truth(NamedTuple):
    """What the scores are held against."""

    labels: Tensor  # (B,), or (2, B) when mixed.
    share: Tensor | None  # (B,): the second label's share, when mixed.
    all_count: bool  # Whether the labels are known to be classes, none of them ignored.
    num_scored: int  # Fewer than the head's classes when they are sampled.
    scored_weight: Tensor | None  # The sum of those classes' weights, for smoothing.


class State(NamedTuple):
    """The head's mode and its small tensors."""

    training: bool
    step: Tensor | None  # Finished steps, if they are being counted.
    margin_state: Tensor | None
    class_weight: Tensor | None
    class_sizes: dict[str, Tensor]

    def frozen(self) -> "State":
        """Return a copy that the end of a backward pass does not reach."""
        if self.step is None and self.margin_state is None:
            return self
        return self._replace(
            step=None if self.step is None else self.step.clone(),
            margin_state=None if self.margin_state is None else self.margin_state.clone(),
        )


class Outcome(NamedTuple):
    value: Tensor  # The reduced loss; (B,) with ``reduction="none"``.
    record: Record | None  # What `head.stats` needs; None in eval mode.
    next_step: Tensor | None
    next_margin_state: Tensor | None
    logit: Tensor | None = None  # The labels' logits with the margin, where they count.


def tail(
    scores: Scores, truth: Truth, state: State, options: Options, wants_logit: bool = False
) -> Outcome:
    """Return the outcome of a batch. ``state`` must be frozen; it is not changed."""
    margin, labels, counted = options.margin, truth.labels, None
    if not truth.all_count:
        counted, labels = read_labels(labels, options.num_classes, options.ignore_index)
    plain = plain_logit(scores, scale_of(options), margin.normalize_weight)
    feature_norm, shares, weights = scores.feature_norm, None, counted
    if truth.share is not None:
        feature_norm, shares = (
            feature_norm.expand_as(plain),
            torch.stack([1 - truth.share, truth.share]),
        )
        weights = shares.detach() if counted is None else shares.detach() * counted

    def rivals_above(logit: Tensor) -> Tensor:
        # The peak first: what all logits share cancels before anything is rounded.
        above = (scores.peak - logit) + scores.log_total
        if shares is None:
            return above
        # The op left out both labels, but each is an ordinary rival of the other.
        is_rival = truth.labels[0] != truth.labels[1]
        is_rival = is_rival if counted is None else is_rival & counted.flip(0)
        return torch.where(is_rival, above.logaddexp(plain.flip(0) - logit), above)

    def look_up(name: str) -> "Tensor | float":  # Quoted, for torch 2.9's compiler.
        if name in state.class_sizes:
            return state.class_sizes[name][labels].to(plain.dtype)
        return getattr(margin, name)

    log_odds, margin_state, warmup = None, state.margin_state, None
    if state.training:
        log_odds = rivals_above(plain).detach().neg()
        if margin_state is not None:
            margin_state = advance(margin, margin_state, feature_norm.detach(), weights)
        if margin.warmup_steps and state.step is not None:
            warmup = (state.step.to(plain.dtype) / margin.warmup_steps).clamp_max(1)
    target = Target(
        cos=scores.cos,
        sin=scores.sin,
        feature_norm=feature_norm,
        weight_norm=scores.weight_norm,
        plain=plain,
        log_odds=log_odds,
        num_classes=truth.num_scored,
        step=state.step,
        state=margin_state,
        training=state.training,
        look_up=look_up,
        warmup=warmup,
    )
    logit, strength = _label_logit(margin, target, scale_of(options), warmup)

    # Past 40, softplus is the identity even in float64.
    losses = surprise = F.softplus(rivals_above(logit), threshold=40)
    if options.label_smoothing:
        losses = losses * (1 - options.label_smoothing)
    if (penalty := margin.penalty(target)) is not None:
        losses = losses + penalty
    own_weight = None if state.class_weight is None else state.class_weight[labels].to(plain.dtype)
    if own_weight is not None:
        losses = losses * own_weight
    if options.label_smoothing:
        all_classes = _surprise_of_all(scores, truth, surprise, logit, plain, own_weight)
        losses = losses.add(all_classes, alpha=options.label_smoothing / truth.num_scored)

    record = None
    if log_odds is not None:
        constant = strength.detach() if isinstance(strength, Tensor) else strength
        record = Record(weights, constant, log_odds, scores.cos.detach(), feature_norm.detach())
    return Outcome(
        _reduce(losses, counted, own_weight, shares, options.reduction),
        record,
        None if state.step is None or margin_state is None else state.step + 1,
        margin_state,
        (logit if counted is None else torch.where(counted, logit, plain)) if wants_logit else None,
    )


def advance(margin: Margin, state: Tensor, feature_norm: Tensor, weights: Tensor | None) -> Tensor:
    """Return the margin's statistics after a batch, given `Record`'s fields of the same names."""
    counted = torch.ones_like(feature_norm, dtype=torch.bool) if weights is None else weights > 0
    if feature_norm.ndim == 2:  # Mixed rows have two labels, but their feature counts once.
        feature_norm, counted = feature_norm[0], counted.any(0)
    return margin.next_state(state, torch.where(counted, feature_norm, 0), counted).to(state.dtype)


def _label_logit(
    margin: Margin, target: Target, scale: float | None, warmup: Tensor | None
) -> tuple[Tensor, Tensor | float]:
    """Return the labels' logits, and the margin's strength in them."""
    plain = logit = target.plain
    # Skipping an identity keeps the gradient at a zero feature.
    if not margin.is_identity:
        logit = margin.apply(target) * (target.feature_norm if scale is None else scale)
        logit = logit if margin.normalize_weight else logit * target.weight_norm
    alpha = margin.strength(target, logit)
    strength = alpha if warmup is None else alpha * warmup
    blend = alpha if target.is_warmed_up else strength
    if margin.is_identity or (not isinstance(blend, Tensor) and blend == 0):
        return plain, strength
    if isinstance(blend, Tensor):
        logit = plain.lerp(logit, blend.to(plain.dtype))
    elif blend != 1:
        logit = plain.lerp(logit, blend)
    return logit.detach() + (plain - plain.detach()) if margin.detach_margin else logit, strength


def _surprise_of_all(
    scores: Scores,
    truth: Truth,
    surprise: Tensor,
    logit: Tensor,
    plain: Tensor,
    own_weight: Tensor | None,
) -> Tensor:
    """Return the class-weighted sum of ``-log p`` over the scored classes."""
    total = truth.num_scored if truth.scored_weight is None else truth.scored_weight
    fall = plain - logit if own_weight is None else (plain - logit) * own_weight
    return ((logit - scores.anchor) + surprise) * total - scores.spread + fall


def _reduce(
    losses: Tensor,
    counted: Tensor | None,
    weights: Tensor | None,
    shares: Tensor | None,
    reduction: str,
) -> Tensor:
    if counted is not None:
        losses = torch.where(counted, losses, 0)
        weights = counted if weights is None else weights * counted
    if shares is not None:
        losses = losses * shares
    if reduction == "none":
        return losses if shares is None else losses.sum(0)
    if reduction == "sum":
        return losses.sum()
    if weights is None:
        return losses.mean() if shares is None else losses.mean(1).sum()
    total = weights.sum(-1)
    means = losses.sum(-1) / total.masked_fill(total == 0, 1)
    return means if shares is None else means.sum()
