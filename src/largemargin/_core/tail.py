"""The tail: from a few numbers a row to the loss, the statistics and the head's next state.

It is one pure function of (B,) vectors in ordinary autograd, which every path calls.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._core.options import Options
from largemargin._core.rows import Rows, State, Truth
from largemargin.margins import Margin, SphereFace2, Target
from largemargin.ops.rivals.contract import Scores
from largemargin.rules import InterTopK
from largemargin.stats import Record


class Outcome(NamedTuple):
    value: Tensor  # The reduced loss; (B,) with ``reduction="none"``.
    record: Record | None  # What `head.stats` needs; None in eval mode.
    next_step: Tensor | None
    next_margin_state: Tensor | None
    # For `logits`: the labels', with the margin where they count, and the nearest rivals' rise.
    logit: Tensor | None = None
    rise: Tensor | None = None
    drift: Tensor | None = None  # `Setup`'s, passed along.


def tail(
    scores: Scores,
    by_row: dict[str, Tensor],
    truth: Truth,
    state: State,
    options: Options,
    wants_logit: bool = False,
) -> Outcome:
    """Return the outcome of a batch. ``state`` must be frozen; it is not changed."""
    margin, offset = options.margin, by_row.get("offset")
    rows = Rows(scores, scores.sin, truth, by_row, state, options)
    plain = rows.plain if offset is None else rows.plain + offset
    # Where one score serves both labels of a mix, it left out both; but each is the other's rival.
    is_rival = None
    if rows.shares is not None and scores.peak.ndim == 1:
        is_rival = truth.labels[0] != truth.labels[1]
        is_rival = is_rival if rows.counted is None else is_rival & rows.counted.flip(0)

    def rivals_above(logit: Tensor, log_total: Tensor) -> Tensor:
        # The peak first: what all logits share cancels before anything is rounded.
        above = (scores.peak - logit) + log_total
        if is_rival is None:
            return above
        return torch.where(is_rival, above.logaddexp(plain.flip(0) - logit), above)

    log_odds = lead = None
    if state.training:
        # A prediction has the bias, and no offset that is for the loss only.
        bare, best = plain.detach(), scores.best
        own = bare if options.has_bias or offset is None else rows.plain.detach()
        lead = own - (
            best if is_rival is None else torch.where(is_rival, best.maximum(own.flip(0)), best)
        )
        if isinstance(margin, SphereFace2):
            log_odds = lead
        elif own is bare and best is scores.peak and is_rival is None:
            log_odds = lead - scores.log_total.detach()  # Small heads count their ops.
        else:
            log_odds = rivals_above(plain, scores.log_total).detach().neg()
    target = rows.target(log_odds)
    logit, strength = _label_logit(margin, target, rows.scale, rows.warmup)
    logit, rise = logit if offset is None else logit + offset, None
    if isinstance(options.rivals, InterTopK):
        scores, rise = _raise_nearest(scores, by_row, rows, options.rivals, strength)

    # Past 40, softplus is the identity even in float64.
    if isinstance(margin, SphereFace2):
        logit = logit + by_row["margin_bias"]
        surprise = scores.log_total.exp().lerp(F.softplus(-logit, threshold=40), margin.balance)
    else:
        surprise = F.softplus(rivals_above(logit, scores.log_total), threshold=40)
    smoothing = _smoothing(by_row, options)
    losses = surprise if smoothing is None else surprise * (1 - smoothing)
    if (penalty := margin.penalty(target)) is not None:
        losses = losses + penalty
    own_weight = None
    if state.class_weight is not None:
        own_weight = state.class_weight[rows.labels].to(plain.dtype)
        losses = losses * own_weight
    if smoothing is not None:
        all_classes = _surprise_of_all(scores, truth, surprise, logit, plain, own_weight)
        losses = losses + all_classes * (smoothing / truth.num_scored)
    if "sample_weight" in by_row:
        losses = losses * by_row["sample_weight"]

    record = None
    if log_odds is not None and lead is not None:
        constant = strength.detach() if isinstance(strength, Tensor) else strength
        cos, norm = scores.cos.detach(), rows.feature_norm.detach()
        record = Record(rows.weights, constant, log_odds, cos, norm, lead)
    if wants_logit and rows.counted is not None:
        logit = torch.where(rows.counted, logit, plain)
    # As in `cross_entropy`, the mean for probabilities is over the rows, whatever their weights.
    divisors = None if truth.is_soft else own_weight
    return Outcome(
        _reduce(losses, rows.counted, divisors, rows.shares, options.reduction),
        record,
        None if state.step is None or rows.margin_state is None else state.step + 1,
        rows.margin_state,
        logit if wants_logit else None,
        rise if wants_logit else None,
    )


def _smoothing(by_row: dict[str, Tensor], options: Options) -> Tensor | float | None:
    own = None if isinstance(options.margin, SphereFace2) else by_row.get("smoothing")
    if own is None:
        return options.label_smoothing or None
    return own + (1 - own) * options.label_smoothing


def _raise_nearest(
    scores: Scores, by_row: dict[str, Tensor], rows: Rows, rule: InterTopK, strength: Tensor | float
) -> tuple[Scores, Tensor]:
    """Return the scores as they are once the nearest rivals' logits have risen, and that rise."""
    cos, scale = by_row["nearest_cos"], rows.scale
    assert scale is not None
    m = rows.look_up("m") if hasattr(rows.margin, "m") else None
    rise = rule.rise(cos, by_row["nearest_sin"], m, strength) * scale
    log_share = (cos * scale + by_row["nearest_offset"] - scores.peak) - scores.log_total
    log_share = log_share.masked_fill(cos.detach() < -1.5, -torch.inf)  # There was no such rival.
    highest = (log_share + rise).detach().amax(0).relu()
    gained = ((log_share + rise) - highest).exp() - (log_share - highest).exp()
    log_total = scores.log_total + highest + (gained.sum(0) + (-highest).exp()).log()
    spread = scores.spread + (rise * by_row["nearest_weight"]).sum(0)
    return scores._replace(log_total=log_total, spread=spread), rise


def _label_logit(
    margin: Margin, target: Target, scale: Tensor | float | None, warmup: Tensor | None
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
