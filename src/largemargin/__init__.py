"""Exact, fused large-margin softmax heads for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from largemargin import distributed, functional, optim
    from largemargin.annealing import InverseDecay, SelfPaced
    from largemargin.distributed import ShardedMarginHead
    from largemargin.functional import softmax, softmax_cross_entropy
    from largemargin.head import MarginHead
    from largemargin.margins import (
        AdaFace,
        ArcFace,
        CombinedMargin,
        CosFace,
        ElasticFace,
        LSoftmax,
        MagFace,
        Margin,
        NormFace,
        SphereFace,
        SphereFace2,
        Target,
    )
    from largemargin.rules import Curricular, InterClassFilter, InterTopK, MisclassifiedVectors
    from largemargin.runs import load_run

__all__ = [
    "AdaFace",
    "ArcFace",
    "CombinedMargin",
    "CosFace",
    "Curricular",
    "ElasticFace",
    "InterClassFilter",
    "InterTopK",
    "InverseDecay",
    "LSoftmax",
    "MagFace",
    "Margin",
    "MarginHead",
    "MisclassifiedVectors",
    "NormFace",
    "SelfPaced",
    "ShardedMarginHead",
    "SphereFace",
    "SphereFace2",
    "Target",
    "distributed",
    "functional",
    "load_run",
    "optim",
    "softmax",
    "softmax_cross_entropy",
]

_SUBMODULES = ("distributed", "functional", "optim")
_HOMES = {
    **dict.fromkeys(
        ("Curricular", "InterClassFilter", "InterTopK", "MisclassifiedVectors"), "rules"
    ),
    "InverseDecay": "annealing",
    "MarginHead": "head",
    "SelfPaced": "annealing",
    "ShardedMarginHead": "distributed",
    "load_run": "runs",
    "softmax": "functional",
    "softmax_cross_entropy": "functional",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `largemargin --help` does not wait for torch.
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES.get(name, 'margins')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
