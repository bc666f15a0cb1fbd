"""Margins of a fixed size on the unit sphere: NormFace, CosFace, ArcFace and their combination."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from largemargin._checks import check_number
from largemargin._torch import can_read
from largemargin.margins._base import Margin, Scale
from largemargin.margins._multiplicative import continue_falling
from largemargin.margins._target import Target

_CLEAR_OF_THE_TURN = 1e-6  # Beyond any rounding of its cosine.


@dataclass(frozen=True)
class NormFace(Margin):
    """Wang et al. 2017 (arXiv:1704.06369): every logit is ``scale * cos(theta)``, with no margin.

    Args:
        scale: The length that features are set to, or ``"auto"``; see `Margin`. The paper learns
            it; here it is fixed.
    """

    scale: Scale = "auto"

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta)``."""
        return target.cos

    @property
    def is_identity(self) -> bool:
        """True: there is no margin."""
        return True


@dataclass(frozen=True)
class CosFace(Margin):
    """Wang et al. 2018 (arXiv:1801.09414), also called AM-Softmax: ``scale * (cos(theta) - m)``.

    Args:
        m: The margin, or a ``(C,)`` tensor with one for each class. The paper's is 0.35.
        scale: The length that features are set to, or ``"auto"``; see `Margin`.
    """

    m: float | Tensor | None = None
    scale: Scale = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_size("m", angle=False, published=0.35)

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta) - m``."""
        return target.cos - target.size("m")


@dataclass(frozen=True)
class ArcFace(Margin):
    """Deng et al. 2019 (arXiv:1801.07698): ``scale * cos(theta + m)``.

    Past ``theta = pi - m``, where that would rise again, it is ``scale * (cos(theta) - m sin(m))``.

    Args:
        m: The margin in radians, or a ``(C,)`` tensor with one for each class. The paper's is 0.5.
        scale: The length that features are set to, or ``"auto"``; see `Margin`.
        easy_margin: Apply the margin only where ``cos(theta) > 0``.
    """

    m: float | Tensor | None = None
    scale: Scale = "auto"
    easy_margin: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_size("m", angle=True, published=0.5)

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta + m)``."""
        return add_angle(target, target.size("m"), self.easy_margin)


@dataclass(frozen=True)
class CombinedMargin(Margin):
    """Deng et al. 2019 (arXiv:1801.07698): ``scale * (cos(m1 theta + m2) - m3)``.

    The target keeps falling once ``m1 theta + m2`` passes pi: as `ArcFace`'s does if ``m1`` is 1,
    and else as L-Softmax's ``psi`` does.

    Args:
        m1: The factor on the angle.
        m2: The angle added, in radians, or a ``(C,)`` tensor of them. The paper's is 0.3.
        m3: The amount taken from the cosine, or a ``(C,)`` tensor of them. The paper's is 0.2.
        scale: The length that features are set to, or ``"auto"``; see `Margin`.
    """

    m1: float = 1.0
    m2: float | Tensor | None = None
    m3: float | Tensor | None = None
    scale: Scale = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("m1", check_number("m1", self.m1, above=True))
        self.check_size("m2", angle=True, published=0.3)
        self.check_size("m3", angle=False, published=0.2)

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(m1 theta + m2) - m3``."""
        if self.m1 == 1:
            return add_angle(target, target.size("m2")) - target.size("m3")
        angle = target.angle * (1 + target.warm_up(self.m1 - 1)) + target.size("m2")
        half_turns = (angle.detach() / math.pi).floor()
        falling = continue_falling(angle.cos(), half_turns, angle.new_full((), -1))
        return falling - target.size("m3")


def add_angle(target: Target, m: Tensor | float, easy_margin: bool = False) -> Tensor:
    """Return ``cos(theta + m)``, or ``cos(theta) - m sin(m)`` past ``theta = pi - m``.

    With ``easy_margin`` it is ``cos(theta)`` wherever that is not positive.
    """
    cos = target.cos
    if isinstance(m, Tensor):
        cos_m, sin_m = m.cos(), m.sin()
        turned = (cos * cos_m).addcmul(target.sin, sin_m, value=-1)
    else:
        cos_m, sin_m = math.cos(m), math.sin(m)  # type: ignore[assignment]
        turned = (cos * cos_m).sub(target.sin, alpha=sin_m)  # type: ignore[arg-type]
    if target.is_threshold:
        return turned
    if easy_margin:
        return torch.where(cos > 0, turned, cos)
    is_readable = not isinstance(m, Tensor) and can_read(cos) and cos.numel()
    if is_readable and cos.detach().min().item() > _CLEAR_OF_THE_TURN - math.cos(m):
        return turned  # Nearly always, and small heads count their ops.
    return torch.where(cos > -cos_m, turned, cos - m * sin_m)
