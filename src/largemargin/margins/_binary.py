"""A margin without a softmax: SphereFace2."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from largemargin._checks import check_choice, check_number
from largemargin.margins._base import Margin, Scale, open_scale
from largemargin.margins._target import Target

_PUBLISHED_SCALE = 32.0
_ANGLES = 1001  # Odd, so that a right angle is among them.


@dataclass(frozen=True)
class SphereFace2(Margin):
    """Wen et al. 2022 (arXiv:2108.01513): one binary classifier for each class, and no softmax.

    With ``g(c) = 2 ((c + 1) / 2)^t - 1`` and one learnt bias ``b``, the head's ``margin_bias``::

        loss = balance * softplus(-(scale * u + b))
               + (1 - balance) * sum(softplus(scale * u_j + b) for each rival j)

    For ``kind="cos"``, ``u = g(cos(theta)) - m`` and ``u_j = g(cos(theta_j)) + m``. For ``"arc"``,
    ``u = g(cos(min(theta + m, pi)))`` and ``u_j = g(cos(theta_j - m))``. With
    ``detach_margin=True`` every ``u`` has the slope 1 in its cosine, as in the authors' code.

    Args:
        m: The margin, in radians for ``"arc"``.
        scale: The paper's ``r``. ``"auto"`` rises with the classes as `Margin`'s does, but to 32,
            and leaves the margin whole.
        t: The exponent of ``g``, at least 1.
        balance: The label's share of the loss; the paper's lambda.
        kind: ``"cos"`` (type C) or ``"arc"`` (type A).
        rival_margin: Whether the rivals have the margin too.
        initial_bias: The first ``b``. By default it is `first_bias` for the head's size.
    """

    m: float = 0.2
    scale: Scale = "auto"
    t: float = 3.0
    balance: float = 0.7
    kind: str = "cos"
    rival_margin: bool = True
    initial_bias: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("kind", self.kind, ("cos", "arc"))
        self.settle("m", check_number("m", self.m, 0, math.pi / 2))
        self.settle("t", check_number("t", self.t, 1, 16))
        self.settle("balance", check_number("balance", self.balance, 1e-6, 1 - 1e-6))
        if self.initial_bias is not None:
            self.settle("initial_bias", check_number("initial_bias", self.initial_bias, -1e3, 1e3))

    def apply(self, target: Target) -> Tensor:
        """Return ``u``."""
        cos, m = target.cos, target.size("m")
        if self.kind == "arc":
            cos, m = (target.angle + m).clamp_max(math.pi).cos(), 0.0
        # Rounding may put a cosine below -1, where a fractional power is NaN.
        return 2 * ((cos + 1) / 2).relu() ** self.t - (1 + m)

    def for_classes(self, num_classes: int) -> Self:
        """Return the margin that a head of this size uses: with a number as its scale."""
        if self.scale != "auto":
            return self
        return replace(self, scale=open_scale(num_classes, _PUBLISHED_SCALE))

    def first_bias(self, num_classes: int, in_features: int | None = None) -> float:
        """Return the value that ``b`` starts at: where its mean gradient is 0 on random directions.

        Without ``in_features`` every cosine counts as 0, which gives the authors' value. That is
        too high for narrow features, where many rivals start close and swamp the first steps.
        """
        if self.initial_bias is not None:
            return self.initial_bias
        m = self.m * (self.warmup_start if self.has_warm_up else 1)
        scale = float(self.for_classes(num_classes).scale)
        angles, density = np.array([math.pi / 2]), np.ones(1)
        if in_features is not None:
            angles = (np.arange(_ANGLES) + 0.5) * math.pi / _ANGLES
            density = np.sin(angles) ** max(in_features - 2, 0)

        def logits(m: float) -> np.ndarray:
            turn, added = (m, 0.0) if self.kind == "arc" else (0.0, m)
            cos = np.cos(np.minimum(angles - turn, math.pi))
            return scale * (2 * ((cos + 1) / 2) ** self.t - 1 + added)

        def total_sigmoid(logits: np.ndarray) -> float:
            return float(density @ np.exp(-np.logaddexp(0, -logits)))

        own, rival = logits(-m), logits(m if self.rival_margin else 0.0)
        odds = self.balance / ((1 - self.balance) * (num_classes - 1))
        high = scale * (1 + m) + abs(math.log(odds)) + 1
        low = -high
        for _ in range(60):
            bias = (low + high) / 2
            is_high = total_sigmoid(rival + bias) > odds * total_sigmoid(-own - bias)
            low, high = (low, bias) if is_high else (bias, high)
        return bias
