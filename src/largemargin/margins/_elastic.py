"""Margins drawn at random: ElasticFace."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from largemargin._checks import check_choice, check_number
from largemargin.margins._additive import add_angle
from largemargin.margins._base import Margin, Scale
from largemargin.margins._target import Target

# The paper's (m, std) for each (kind, plus).
_DEFAULTS = {
    ("arc", False): (0.5, 0.05),
    ("arc", True): (0.5, 0.0175),
    ("cos", False): (0.35, 0.05),
    ("cos", True): (0.35, 0.025),
}


@dataclass(frozen=True)
class ElasticFace(Margin):
    """Boutros et al. 2022 (arXiv:2109.09416): each row's margin is drawn from ``N(m, std^2)``.

    Draws come from torch's global generator, like dropout's. Eval mode uses ``m`` itself.

    Args:
        m: The mean margin, or a ``(C,)`` tensor of them. By default `ArcFace`'s for ``"arc"``
            and `CosFace`'s for ``"cos"``.
        scale: The length that features are set to, or ``"auto"``; see `Margin`.
        std: The margin's deviation. By default 0.05, or with ``plus``, 0.0175 for ``"arc"``
            and 0.025 for ``"cos"``.
        kind: Apply the margin as `ArcFace` does (``"arc"``), or as `CosFace` does (``"cos"``).
        plus: Give the largest draws to the rows furthest from their class (ElasticFace+).
    """

    is_random: ClassVar[bool] = True
    m: float | Tensor | None = None
    scale: Scale = "auto"
    std: float | None = None
    kind: str = "arc"
    plus: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("kind", self.kind, ("arc", "cos"))
        m, std = _DEFAULTS[self.kind, bool(self.plus)]
        self.check_size("m", angle=self.kind == "arc", published=m)
        self.settle("std", check_number("std", std if self.std is None else self.std))

    def apply(self, target: Target) -> Tensor:
        """Return ``cos(theta + m)`` or ``cos(theta) - m``, with a fresh ``m`` for each row."""
        m = target.size("m")
        if target.training and self.std and not target.is_threshold:
            noise = torch.randn_like(target.cos)
            if self.plus:
                noise = noise.scatter(-1, target.cos.argsort(), noise.sort(descending=True).values)
            m = m + noise * target.warm_up(self.std)
        return add_angle(target, m) if self.kind == "arc" else target.cos - m
