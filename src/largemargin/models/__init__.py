"""The networks that a run trains."""

from largemargin.models._backbones import paper_cnn, perceptron, small_cnn, timm_config, timm_net
from largemargin.models._model import Model, Standardize

__all__ = [
    "Model",
    "Standardize",
    "paper_cnn",
    "perceptron",
    "small_cnn",
    "timm_config",
    "timm_net",
]
