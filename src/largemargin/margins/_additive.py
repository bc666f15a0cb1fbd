"""Margins of a fixed size on the unit sphere: NormFace, CosFace, ArcFace and their combination."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from largemargin._checks import can_read, check_number
from largemargin.margins._base import Margin
from largemargin.margins._multiplicative import continue_falling
from largemargin.margins._target import Target


@dataclass(frozen=True, eq=False, repr=False)
class NormFace(Margin):
    """Wang et al. 2017 (arXiv:1704.06369): every logit is ``scale * cos(theta)``, with no margin.

    Args:
        scale: The length that features are set to. The paper learns it; here it is fixed.
    """

    scale: float = 20.0

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta)``."""
        return target.cos


@dataclass(frozen=True, eq=False, repr=False)
class CosFace(Margin):
    """Wang et al. 2018 (arXiv:1801.09414), also called AM-Softmax: ``scale * (cos(theta) - m)``.

    Args:
        m: The margin, or a ``(C,)`` tensor with one for each class.
        scale: The length that features are set to.
    """

    m: float | Tensor = 0.35
    scale: float = 64.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("m", angle=False)

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta) - m``."""
        return target.cos - target.size("m")


@dataclass(frozen=True, eq=False, repr=False)
class ArcFace(Margin):
    """Deng et al. 2019 (arXiv:1801.07698): ``scale * cos(theta + m)``.

    Past ``theta = pi - m``, where that would rise again, it is ``scale * (cos(theta) - m sin(m))``.

    Args:
        m: The margin in radians, or a ``(C,)`` tensor with one for each class.
        scale: The length that features are set to.
        easy_margin: Apply the margin only where ``cos(theta) > 0``.
    """

    m: float | Tensor = 0.5
    scale: float = 64.0
    easy_margin: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("m", angle=True)

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta + m)``."""
        margined = add_angle(target, target.size("m"))
        return torch.where(target.cos > 0, margined, target.cos) if self.easy_margin else margined


@dataclass(frozen=True, eq=False, repr=False)
class CombinedMargin(Margin):
    """Deng et al. 2019 (arXiv:1801.07698): ``scale * (cos(m1 theta + m2) - m3)``.

    The target keeps falling once ``m1 theta + m2`` passes pi: as `ArcFace`'s does if ``m1`` is 1,
    and else as L-Softmax's ``psi`` does.

    Args:
        m1: The factor on the angle.
        m2: The angle added, in radians, or a ``(C,)`` tensor of them.
        m3: The amount taken from the cosine, or a ``(C,)`` tensor of them.
        scale: The length that features are set to.
    """

    m1: float = 1.0
    m2: float | Tensor = 0.3
    m3: float | Tensor = 0.2
    scale: float = 64.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("m1", check_number("m1", self.m1, above=True))
        self._check_size("m2", angle=True)
        self._check_size("m3", angle=False)

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(m1 theta + m2) - m3``."""
        if self.m1 == 1:
            return add_angle(target, target.size("m2")) - target.size("m3")
        angle = target.angle * (1 + target.warm_up(self.m1 - 1)) + target.size("m2")
        half_turns = (angle.detach() / math.pi).floor()
        return continue_falling(angle.cos(), half_turns) - target.size("m3")


def add_angle(target: Target, m: Tensor | float) -> Tensor:
    """Return ``cos(theta + m)``, or ``cos(theta) - m sin(m)`` past ``theta = pi - m``."""
    cos_m, sin_m = (m.cos(), m.sin()) if isinstance(m, Tensor) else (math.cos(m), math.sin(m))
    turned, before_the_turn = target.cos * cos_m - target.sin * sin_m, target.cos > -cos_m
    if can_read(turned) and before_the_turn.all():  # Nearly always, and small heads count ops.
        return turned
    return torch.where(before_the_turn, turned, target.cos - m * sin_m)
