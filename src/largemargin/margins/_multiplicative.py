"""Margins that multiply the angle: L-Softmax and SphereFace."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from largemargin._checks import check_integer
from largemargin.annealing import InverseDecay, SelfPaced
from largemargin.margins._base import Margin
from largemargin.margins._target import Target


@dataclass(frozen=True)
class _Factor:
    m: int = 4


# Fields are ordered by their first definition, from the last base on: so `m` precedes `anneal`.
@dataclass(frozen=True)
class _MultiplicativeMargin(Margin, _Factor):
    anneal: float | InverseDecay | SelfPaced = SelfPaced()  # noqa: RUF009 (it is immutable)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("m", check_integer("m", self.m, minimum=1))

    def apply(self, target: Target) -> Tensor:
        """Return ``psi(theta)``, which falls from 1 to ``1 - 2m``."""
        # psi is smooth across segments, so rounding may put an edge on either side. Segments that
        # are a hair wider keep an angle of pi in the last.
        angle = target.cos.detach().clamp(-1, 1).acos_()
        width = math.pi / self.m * (1 + 4 * torch.finfo(angle.dtype).eps)
        segment = angle.div_(width, rounding_mode="trunc")
        minus_one = segment.new_full((), -1)
        return continue_falling(_cos_of_multiple(target.cos, self.m, minus_one), segment, minus_one)

    @property
    def is_identity(self) -> bool:
        """Whether ``m`` is 1."""
        return self.m == 1


@dataclass(frozen=True)
class LSoftmax(_MultiplicativeMargin):
    """The large-margin softmax of Liu et al. 2016 (arXiv:1612.02295).

    Neither features nor weights are normalised. The label's logit is::

        |x| |w| (lambda cos(theta) + psi(theta)) / (1 + lambda)
        psi(theta) = (-1)^k cos(m theta) - 2k,   k pi/m <= theta <= (k + 1) pi/m

    Args:
        m: The margin, a positive integer. 1 is plain softmax.
        anneal: Lambda: `SelfPaced`, `InverseDecay`, or a constant (0 is the paper's pure loss).
            In eval mode the first two drop the margin, and a constant keeps it.
    """

    normalize_weight: ClassVar[bool] = False


@dataclass(frozen=True)
class SphereFace(_MultiplicativeMargin):
    """A-Softmax, Liu et al. 2017 (arXiv:1704.08063): `LSoftmax` with weights of length 1.

    Args:
        m: The margin, a positive integer.
        anneal: Lambda, as for `LSoftmax`.
    """


def continue_falling(cos: Tensor, half_turns: Tensor, minus_one: Tensor) -> Tensor:
    """Return ``(-1)^k cos - 2k``: a cosine that goes on falling after ``k`` half turns."""
    return (cos * minus_one.pow(half_turns)).sub(half_turns, alpha=2)


def _cos_of_multiple(cos: Tensor, m: int, minus_one: Tensor) -> Tensor:
    # Chebyshev's polynomials, because acos has no finite slope at 1 or -1.
    if m == 1:
        return cos
    half = _cos_of_multiple(cos, m // 2, minus_one)
    if m % 2 == 0:
        return minus_one.addcmul(half, half, value=2)
    return (-cos).addcmul(half, _cos_of_multiple(cos, m // 2 + 1, minus_one), value=2)
