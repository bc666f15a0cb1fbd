"""The margins. Each changes one logit in a row: the label's."""

from largemargin.margins._adaptive import AdaFace, MagFace
from largemargin.margins._additive import ArcFace, CombinedMargin, CosFace, NormFace
from largemargin.margins._base import Margin
from largemargin.margins._binary import SphereFace2
from largemargin.margins._elastic import ElasticFace
from largemargin.margins._multiplicative import LSoftmax, SphereFace
from largemargin.margins._target import Target

__all__ = [
    "AdaFace",
    "ArcFace",
    "CombinedMargin",
    "CosFace",
    "ElasticFace",
    "LSoftmax",
    "MagFace",
    "Margin",
    "NormFace",
    "SphereFace",
    "SphereFace2",
    "Target",
]
