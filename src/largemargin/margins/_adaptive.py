"""Margins that read a feature's length as its quality: AdaFace and MagFace."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from largemargin._checks import check_number
from largemargin.margins._additive import add_angle
from largemargin.margins._base import Margin
from largemargin.margins._target import Target


@dataclass(frozen=True, eq=False, repr=False)
class AdaFace(Margin):
    """Kim et al. 2022 (arXiv:2204.00964): hard rows count for more only if their quality is high.

    With running statistics of the feature norm, which the head keeps::

        q = clip(h (|x| - mean) / std, -1, 1)          a constant to autograd
        target = scale * (cos(theta - m q) - m (1 + q))

    ``theta - m q`` is clipped to [0, pi].

    Args:
        m: The margin, or a ``(C,)`` tensor with one for each class.
        scale: The length that features are set to.
        h: How much of the norms' spread maps into [-1, 1].
        momentum: The share of each batch in the running statistics, as in ``nn.BatchNorm1d``.
    """

    m: float | Tensor = 0.4
    scale: float = 64.0
    h: float = 0.333
    momentum: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("m", angle=True)
        self._set("h", check_number("h", self.h))
        self._set("momentum", check_number("momentum", self.momentum, 0, 1))

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta - m q) - m (1 + q)``."""
        assert target.state is not None
        mean, std = target.state.unbind()
        # The authors' 1e-3 keeps q near 0 when every feature has the same length.
        quality = (self.h * (target.feature_norm.detach() - mean) / (std + 1e-3)).clamp(-1, 1)
        m = target.size("m")
        return (target.angle - m * quality).clamp(0, math.pi).cos() - m * (1 + quality)

    def initial_state(self) -> Tensor:
        """Return the authors' starting mean and deviation, under which ``q`` is near 0."""
        return torch.tensor([20.0, 100.0])

    def next_state(self, state: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Move the mean and deviation towards this batch's."""
        count = counted.sum()
        mean = torch.where(counted, feature_norm, 0).sum() / count
        variance = torch.where(counted, feature_norm - mean, 0).square().sum() / (count - 1)
        batch = torch.stack([mean, variance.sqrt()]).to(state.dtype)
        # Neither a batch too small to have a spread nor one that overflowed may poison the run.
        usable = batch.isfinite() & (count > 0)
        return torch.where(usable, state.lerp(batch, self.momentum), state)


@dataclass(frozen=True, eq=False, repr=False)
class MagFace(Margin):
    """Meng et al. 2021 (arXiv:2103.06627): `ArcFace` whose margin grows with the feature's length.

    With ``a = clip(|x|, min_norm, max_norm)``, the margin runs linearly from ``min_m`` to
    ``max_m``, and each row's loss gains a regulariser that rewards length::

        regularizer * (1 / a + a / max_norm^2)

    Args:
        min_m: The margin at ``min_norm``, in radians; the paper's ``l_m``.
        max_m: The margin at ``max_norm``; ``u_m``.
        scale: The length that features are set to.
        min_norm: The shortest length that counts; ``l_a``.
        max_norm: The longest; ``u_a``.
        regularizer: The weight of the regulariser; ``lambda_g``.
    """

    min_m: float | Tensor = 0.4
    max_m: float | Tensor = 0.8
    scale: float = 64.0
    min_norm: float = 10.0
    max_norm: float = 110.0
    regularizer: float = 35.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("min_m", angle=True)
        self._check_size("max_m", angle=True)
        if torch.as_tensor(self.max_m < self.min_m).any():
            raise ValueError(f"max_m must be at least min_m, got {self.max_m} and {self.min_m}.")
        self._set("min_norm", check_number("min_norm", self.min_norm, above=True))
        self._set("max_norm", check_number("max_norm", self.max_norm, self.min_norm, above=True))
        self._set("regularizer", check_number("regularizer", self.regularizer))

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta + m(a))``."""
        share = (self._length(target) - self.min_norm) / (self.max_norm - self.min_norm)
        return add_angle(target, (1 - share) * target.size("min_m") + share * target.size("max_m"))

    def penalty(self, target: Target) -> Tensor:
        """Return the magnitude regulariser."""
        length = self._length(target)
        return self.regularizer * (1 / length + length / self.max_norm**2)

    def _length(self, target: Target) -> Tensor:
        return target.feature_norm.clamp(self.min_norm, self.max_norm)
