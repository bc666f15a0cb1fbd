"""What a margin is given: how each feature lies to its own class's weight."""

from collections.abc import Callable

import torch
from torch import Tensor


class Target:
    """The rows of a batch as a `Margin` sees them: one value a row, in float32 or better.

    A zero feature or weight counts as perpendicular to everything.

    Attributes:
        cos: The cosine of the angle between the feature and its label's weight.
        feature_norm: The length of the feature, before any normalisation.
        weight_norm: The length of the label's weight, likewise.
        plain: The label's logit without a margin.
        log_odds: ``log(p / (1 - p))`` for the label's margin-free probability ``p``, a constant to
            autograd. None in eval mode.
        num_classes: How many classes are scored; fewer than the head's when they are sampled.
        step: Finished training steps. None in eval mode, and unless `Margin.needs_step`.
        state: The margin's running statistics, or None. See `Margin.initial_state`.
        training: Whether the head is in training mode.
        is_threshold: Whether the result is wanted as a rule's threshold for hard rivals. A margin
            then gives its bare formula, with no fallback and no random draw.
        is_warmed_up: Whether the margin has called `size` or `warm_up`. If it never does, the
            head fades it in as a whole.
    """

    def __init__(
        self,
        *,
        cos: Tensor,
        sin: Callable[[], Tensor],
        feature_norm: Tensor,
        weight_norm: Tensor,
        plain: Tensor,
        log_odds: Tensor | None,
        num_classes: int,
        step: Tensor | None,
        state: Tensor | None,
        training: bool,
        is_threshold: bool,
        look_up: Callable[[str], Tensor | float],
        warmup: Tensor | None,
    ) -> None:
        self.cos = cos
        self.feature_norm = feature_norm
        self.weight_norm = weight_norm
        self.plain = plain
        self.log_odds = log_odds
        self.num_classes = num_classes
        self.step = step
        self.state = state
        self.training = training
        self.is_threshold = is_threshold
        self.is_warmed_up = False
        self._sin = sin
        self._look_up = look_up
        self._warmup = warmup

    @property
    def sin(self) -> Tensor:
        """The sine of the angle: exact even where the cosine rounds to 1."""
        return self._sin()

    @property
    def angle(self) -> Tensor:
        """The angle in [0, pi]. Unlike ``acos(cos)``, its gradient is finite at both ends."""
        return torch.atan2(self.sin, self.cos)

    def size(self, name: str = "m") -> Tensor | float:
        """Return the margin's setting ``name`` for these rows, warmed up.

        If the setting is a ``(C,)`` tensor, each row gets its label's value.
        """
        return self.warm_up(self._look_up(name))

    def warm_up(self, size: Tensor | float) -> Tensor | float:
        """Scale a margin's size by how far ``warmup_steps`` has come, from 0 to 1."""
        self.is_warmed_up = True
        return size if self._warmup is None else size * self._warmup
