"""Margins that read a feature's length as its quality: AdaFace and MagFace."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from largemargin._checks import check_number
from largemargin.margins._additive import add_angle
from largemargin.margins._base import Margin, Scale
from largemargin.margins._target import Target


@dataclass(frozen=True)
class AdaFace(Margin):
    """Kim et al. 2022 (arXiv:2204.00964): hard rows count for more only if their quality is high.

    With running statistics of the feature norm, which the head keeps::

        q = clip(h (|x| - mean) / std, -1, 1)          a constant to autograd
        target = scale * (cos(theta - m q) - m (1 + q))

    ``theta - m q`` is clipped to [0, pi].

    Args:
        m: The margin, or a ``(C,)`` tensor with one for each class. The paper's is 0.4.
        scale: The length that features are set to, or ``"auto"``; see `Margin`.
        h: How much of the norms' spread maps into [-1, 1].
        momentum: The share of each batch in the running statistics, as in ``nn.BatchNorm1d``.
    """

    m: float | Tensor | None = None
    scale: Scale = "auto"
    h: float = 0.333
    momentum: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_size("m", angle=True, published=0.4)
        self.settle("h", check_number("h", self.h))
        self.settle("momentum", check_number("momentum", self.momentum, 0, 1))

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


@dataclass(frozen=True)
class MagFace(Margin):
    """Meng et al. 2021 (arXiv:2103.06627): `ArcFace` whose margin grows with the feature's length.

    With ``a = clip(|x|, min_norm, max_norm)``, the margin runs linearly from ``min_m`` to
    ``max_m``, and each row's loss gains a regulariser that rewards length::

        regularizer * (1 / a + a / max_norm^2)

    Args:
        min_m: The margin at ``min_norm``, in radians; the paper's ``l_m``. The paper's is 0.4.
        max_m: The margin at ``max_norm``; ``u_m``. The paper's is 0.8.
        scale: The length that features are set to, or ``"auto"``; see `Margin`. That is the
            default, unless ``min_m`` or ``max_m`` is given: the authors set them, the regulariser
            and the scale of 64 together.
        min_norm: The shortest length that counts; ``l_a``.
        max_norm: The longest; ``u_a``.
        regularizer: The weight of the regulariser; ``lambda_g``.
        easy_margin: Apply the margin only where ``cos(theta) > 0``, as the authors' code does.
    """

    min_m: float | Tensor | None = None
    max_m: float | Tensor | None = None
    scale: Scale | None = None
    min_norm: float = 10.0
    max_norm: float = 110.0
    regularizer: float = 35.0
    easy_margin: bool = False

    def __post_init__(self) -> None:
        if self.scale is None:
            self.settle("scale", "auto" if self.min_m is None and self.max_m is None else 64.0)
        super().__post_init__()
        if (self.min_m is None) != (self.max_m is None):  # A share of one could pass the other.
            self.settle(*(("min_m", 0.4) if self.min_m is None else ("max_m", 0.8)))
        self.check_size("min_m", angle=True, published=0.4)
        self.check_size("max_m", angle=True, published=0.8)
        least, most = self.min_m, self.max_m
        if (
            least is not None
            and most is not None
            and torch.as_tensor(most < least, device="cpu").any()
        ):
            raise ValueError(f"max_m must be at least min_m, got {self.max_m} and {self.min_m}.")
        self.settle("min_norm", check_number("min_norm", self.min_norm, above=True))
        self.settle("max_norm", check_number("max_norm", self.max_norm, self.min_norm, above=True))
        self.settle("regularizer", check_number("regularizer", self.regularizer))

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta + m(a))``."""
        share = (self._length(target) - self.min_norm) / (self.max_norm - self.min_norm)
        m = (1 - share) * target.size("min_m") + share * target.size("max_m")
        return add_angle(target, m, self.easy_margin)

    def penalty(self, target: Target) -> Tensor:
        """Return the magnitude regulariser."""
        length = self._length(target)
        return self.regularizer * (1 / length + length / self.max_norm**2)

    def _length(self, target: Target) -> Tensor:
        return target.feature_norm.clamp(self.min_norm, self.max_norm)
