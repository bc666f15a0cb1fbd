"""Rules that change the rivals' logits, given to a head as ``rivals=``.

A row's rivals are the classes that are not its label. With ``c`` a rival's cosine, each rule says
what stands in for ``c``. They need a margin with a ``scale`` and unit weights, and apply to the
loss and to the labelled logits, never to predictions.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from largemargin._checks import check_integer, check_number

__all__ = ["Curricular", "InterClassFilter", "InterTopK", "MisclassifiedVectors"]

_MOST_TOP_K = 256
_REFERENCE_MARGIN, _NO_MARGIN = 0.2, 0.001

Number = Tensor | float


@dataclass(frozen=True)
class InterTopK:
    """Zhao et al. 2021 (arXiv:2110.05042): the ``k`` nearest rivals get ``cos(theta - p)``.

    As in wespeaker, the penalty follows the margin: ``p = penalty * m / 0.2``, where ``m`` is the
    margin's size times its present strength. A margin without an ``m`` counts as 0.2.

    Args:
        k: How many rivals, at most 256 and fewer than the classes.
        penalty: ``p`` at ``m = 0.2``, in radians.
    """

    k: int = 5
    penalty: float = 0.06

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", check_integer("k", self.k, minimum=1))
        object.__setattr__(self, "penalty", check_number("penalty", self.penalty, 0, 1))
        if self.k > _MOST_TOP_K:
            raise ValueError(f"k must be at most {_MOST_TOP_K}, got {self.k}.")

    def rise(self, cos: Tensor, sin: Tensor, m: Number | None, strength: Number) -> Tensor:
        """Return ``cos(theta - p) - cos(theta)``."""
        size = torch.ones_like(cos) * ((_REFERENCE_MARGIN if m is None else m) * strength)
        p = size.masked_fill(size <= _NO_MARGIN, 0) * (self.penalty / _REFERENCE_MARGIN)
        return cos * (p.cos() - 1) + sin * p.sin()


class QuadraticRule(ABC):
    """A rule that replaces each cosine above its row's threshold by ``a + b c + d c^2``."""

    @abstractmethod
    def terms(self, margined: Tensor, state: Tensor | None) -> tuple[Number, ...]:
        """Return the threshold, ``a``, ``b`` and ``d``, given the labels' margined cosines."""


@dataclass(frozen=True)
class InterClassFilter(QuadraticRule):
    """An et al. 2022 (arXiv:2203.15565): a rival with ``c > threshold`` gets 0, and no gradient.

    It takes a close rival for the same identity under another label, so it also silences real
    confusions between similar classes.

    Args:
        threshold: A cosine. As in insightface, 0 turns the rule off.
    """

    threshold: float = 0.4

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", check_number("threshold", self.threshold, 0, 1))

    def terms(self, margined: Tensor, state: Tensor | None) -> tuple[Number, ...]:
        """Return the threshold and three zeros."""
        return self.threshold or math.inf, 0.0, 0.0, 0.0


@dataclass(frozen=True)
class MisclassifiedVectors(QuadraticRule):
    """MV-Softmax, Wang et al. 2020: a rival above the margined label gets ``(1 + t) c + t``.

    Args:
        t: How much such a rival is raised, from 0 to 1.
    """

    t: float = 0.2

    def __post_init__(self) -> None:
        object.__setattr__(self, "t", check_number("t", self.t, 0, 1))

    def terms(self, margined: Tensor, state: Tensor | None) -> tuple[Number, ...]:
        """Return the margined cosine, ``t``, ``1 + t`` and 0."""
        return margined, self.t, 1 + self.t, 0.0


@dataclass(frozen=True)
class Curricular(QuadraticRule):
    """CurricularFace, Huang et al. 2020: a rival above the margined label gets ``c (t + c)``.

    ``t`` is the running mean of the labels' cosines, from 0, which the head keeps as
    ``rivals_state``. So hard rivals count for little at first, and for more as the model learns.

    Args:
        momentum: The share of each training batch in ``t``.
    """

    momentum: float = 0.01

    def __post_init__(self) -> None:
        object.__setattr__(self, "momentum", check_number("momentum", self.momentum, 0, 1))

    def terms(self, margined: Tensor, state: Tensor | None) -> tuple[Number, ...]:
        """Return the margined cosine, 0, ``t`` and 1."""
        assert state is not None
        return margined, 0.0, state, 1.0


Rule = InterTopK | InterClassFilter | MisclassifiedVectors | Curricular
