"""What a margin is given: how each feature lies to its own class's weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """Each feature against its label's weight row. All are shaped like the labels."""

    plain: Tensor  # The margin-free logit.
    cos: Tensor
    sin: Tensor
    feature_norm: Tensor
    weight_norm: Tensor


class Target:
    """The rows of a batch as `Margin.apply` sees them: one value a row, in float32 or better.

    A zero feature or weight counts as perpendicular to everything.

    Attributes:
        cos: The cosine of the angle between the feature and its label's weight.
        sin: The sine, from the perpendicular part: exact even where the cosine rounds to 1.
        feature_norm: The length of the feature, before any normalisation.
        weight_norm: The length of the label's weight, likewise.
        state: The margin's running statistics, or None. See `Margin.initial_state`.
        training: Whether the head is in training mode.
    """

    def __init__(
        self,
        geometry: Geometry,
        look_up: Callable[[str], Tensor | float],
        warmup: Tensor | None,
        state: Tensor | None,
        training: bool,
    ) -> None:
        self.cos = geometry.cos
        self.sin = geometry.sin
        self.feature_norm = geometry.feature_norm
        self.weight_norm = geometry.weight_norm
        self.state = state
        self.training = training
        self._look_up = look_up
        self._warmup = warmup
        self._warmed_up = False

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
        """Scale a margin's size by how far ``warmup_steps`` has come, from 0 to 1.

        A margin that calls neither this nor `size` is faded in as a whole instead.
        """
        self._warmed_up = True
        return size if self._warmup is None else size * self._warmup
