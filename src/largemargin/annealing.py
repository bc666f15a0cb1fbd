"""Schedules for lambda, the weight of the plain logit in the label's blend.

The target logit is ``plain + alpha * (margined - plain)``, where ``alpha = 1 / (1 + lambda)``.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from largemargin._checks import check_integer, check_number

__all__ = ["InverseDecay", "SelfPaced"]


@dataclass(frozen=True)
class InverseDecay:
    """The original layer's schedule: ``lambda = max(minimum, base * (1 + gamma * t) ** -power)``.

    ``t`` is ``start + 1`` on the first training step. The head counts the steps and saves the
    count in its ``state_dict``.

    Args:
        base: Lambda at ``t = 0``.
        gamma: How fast lambda falls.
        power: The exponent of the decay.
        minimum: The floor of lambda; Caffe's ``lambda_min``.
        start: Steps taken before this run; Caffe's ``iteration``.

    Example:
        >>> InverseDecay(base=1000, gamma=0.12, power=1, minimum=5)(99)
        tensor(76.9231, dtype=torch.float64)
    """

    base: float
    gamma: float
    power: float
    minimum: float = 0
    start: int = 0

    def __post_init__(self) -> None:
        for name in ("base", "gamma", "power", "minimum"):
            object.__setattr__(self, name, check_number(name, getattr(self, name)))
        object.__setattr__(self, "start", check_integer("start", self.start, minimum=0))

    def __call__(self, step: int | Tensor) -> Tensor:
        """Return lambda for the training step that follows ``step`` finished ones."""
        step = torch.as_tensor(step)
        t = (step + (self.start + 1)).to(torch.float32 if step.is_mps else torch.float64)
        return (self.base * (1 + self.gamma * t) ** -self.power).clamp_min(self.minimum)


@dataclass(frozen=True)
class SelfPaced:
    """Give each row as much margin as the model's confidence in that row has earned.

    With ``p`` the margin-free probability of the label among ``C`` classes::

        alpha = max(0, (C p - 1) / (C - 1)) / (1 + minimum)

    At chance level this is plain softmax, so collapsing features switch the margin off. ``alpha``
    is also held so low that the label's logit falls by at most ``max(0, log(p / (1 - p))) + cap``,
    however long the features are. The rule has no state, and ``alpha`` is a constant to autograd.
    It is not from the paper.

    Args:
        minimum: Lambda for a row that the model is sure of.
        cap: How far the margin may push the label's logit below its rivals; ``math.inf`` for
            no limit.
    """

    minimum: float = 12
    cap: float = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "minimum", check_number("minimum", self.minimum))
        if self.cap != math.inf:
            object.__setattr__(self, "cap", check_number("cap", self.cap, above=True))

    def alpha(self, log_odds: Tensor, num_classes: int, fall: Tensor | None = None) -> Tensor:
        """Return each row's ``alpha``.

        Args:
            log_odds: The margin-free ``log(p / (1 - p))``.
            num_classes: ``C``.
            fall: How far the whole margin lowers the label's logit. Without it there is no cap.
        """
        log_odds = log_odds.detach()
        above_chance = log_odds.sigmoid().sub_(1 / num_classes).relu_()
        alpha = above_chance.mul_(num_classes / (num_classes - 1) / (1 + self.minimum))
        if fall is None or self.cap == math.inf:
            return alpha
        return alpha.minimum(log_odds.relu().add_(self.cap).div_(fall.detach().abs()))
