"""A batch's rows as a margin sees them, for the tail and for a rule's threshold."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from largemargin._core.batch import read_labels
from largemargin._core.options import Options, scale_of
from largemargin.margins import Margin, Target
from largemargin.ops.rivals.contract import Scores
from largemargin.ops.rivals.geometry import Measures, plain_logit

_EXP_RAMP_REMAINDER = 0.001 / (1 + 1e-6)  # wespeaker's.


class Truth(NamedTuple):
    """What the scores are held against."""

    labels: Tensor  # (B,), or (2, B) when mixed.
    all_count: bool  # Whether the labels are known to be classes, none of them ignored.
    is_soft: bool  # Whether they came as probabilities.
    num_scored: int  # Fewer than the head's classes when they are sampled.
    scored_weight: Tensor | None  # The sum of those classes' weights, for smoothing.


class State(NamedTuple):
    """The head's mode and its small tensors."""

    training: bool
    step: Tensor | None  # Finished steps, if they are being counted.
    margin_state: Tensor | None
    class_weight: Tensor | None
    class_sizes: dict[str, Tensor]
    class_offset: Tensor | None = None
    rivals_state: Tensor | None = None

    def frozen(self) -> Self:
        """Return a copy that the end of a backward pass does not reach."""
        if self.step is None and self.margin_state is None and self.rivals_state is None:
            return self
        return self._replace(
            step=None if self.step is None else self.step.clone(),
            margin_state=None if self.margin_state is None else self.margin_state.clone(),
            rivals_state=None if self.rivals_state is None else self.rivals_state.clone(),
        )


class Rows:
    """``by_row`` has any of the batch's own tensors, and of those that `score` measures."""

    def __init__(
        self,
        measures: Scores | Measures,
        sin: Callable[[], Tensor],
        truth: Truth,
        by_row: dict[str, Tensor],
        state: State,
        options: Options,
    ) -> None:
        self.measures, self.sin, self.state, self.margin = measures, sin, state, options.margin
        self.num_scored, self.labels = truth.num_scored, truth.labels
        self.counted: Tensor | None = None  # None if all do.
        if not truth.all_count:
            self.counted, self.labels = read_labels(
                self.labels, options.num_classes, options.ignore_index
            )
        self.scale = by_row.get("scale", scale_of(options))
        self.plain = plain_logit(measures, self.scale, self.margin.normalize_weight)
        self.feature_norm = by_row.get("feature_norm", measures.feature_norm)
        self.shares, self.weights = None, self.counted  # Of each label.
        if (share := by_row.get("share")) is not None:
            self.feature_norm = self.feature_norm.expand_as(self.plain)
            self.shares = torch.stack([1 - share, share])
            weights = self.shares.detach()
            self.weights = weights if self.counted is None else weights * self.counted
        self.warmup = warm_up_of(self.margin, state, self.plain.dtype)
        self.margin_state = state.margin_state
        if state.training and self.margin_state is not None:
            norm = self.feature_norm.detach()
            self.margin_state = advance(self.margin, self.margin_state, norm, self.weights)

    def look_up(self, name: str) -> Tensor | float:
        if name in self.state.class_sizes:
            return self.state.class_sizes[name][self.labels].to(self.plain.dtype)
        return getattr(self.margin, name)

    def target(self, log_odds: Tensor | None, is_threshold: bool = False) -> Target:
        return Target(
            cos=self.measures.cos,
            sin=self.sin,
            feature_norm=self.feature_norm,
            weight_norm=self.measures.weight_norm,
            plain=self.plain,
            log_odds=log_odds,
            num_classes=self.num_scored,
            step=self.state.step,
            state=self.margin_state,
            training=self.state.training,
            is_threshold=is_threshold,
            look_up=self.look_up,
            warmup=self.warmup,
        )

    def threshold(self) -> Tensor:
        """Return the margined cosine that makes a rival a hard one."""
        target = self.target(None, is_threshold=True)
        margined = self.margin.apply(target)
        if self.warmup is None or target.is_warmed_up:
            return margined
        return target.cos.lerp(margined, self.warmup)


def warm_up_of(margin: Margin, state: State, dtype: torch.dtype) -> Tensor | None:
    """Return the share of its size that the margin has now, or None for all of it."""
    if not (state.training and margin.has_warm_up) or state.step is None:
        return None
    since = state.step - margin.warmup_delay if margin.warmup_delay else state.step
    if not margin.warmup_steps:
        share = (since >= 0).to(dtype)
    else:
        share = (since.to(dtype) / margin.warmup_steps).clamp(0, 1)
    if margin.warmup_shape == "exp":
        share = torch.where(share < 1, 1 - _EXP_RAMP_REMAINDER**share, 1)
    return share * (1 - margin.warmup_start) + margin.warmup_start if margin.warmup_start else share


def advance(margin: Margin, state: Tensor, feature_norm: Tensor, weights: Tensor | None) -> Tensor:
    """Return the margin's statistics after a batch, given `Record`'s fields of the same names."""
    counted = torch.ones_like(feature_norm, dtype=torch.bool) if weights is None else weights > 0
    if feature_norm.ndim == 2:  # Mixed rows have two labels, but their feature counts once.
        feature_norm, counted = feature_norm[0], counted.any(0)
    return margin.next_state(state, torch.where(counted, feature_norm, 0), counted).to(state.dtype)
