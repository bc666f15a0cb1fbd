"""The networks that a run trains."""

from largemargin.models._backbones import paper_cnn, perceptron, small_cnn, timm_config, timm_net
from largemargin.models._model import Model, Standardize
from largemargin.models._residual import ResidualNeck, residual_cnn

__all__ = [
    "Model",
    "ResidualNeck",
    "Standardize",
    "paper_cnn",
    "perceptron",
    "residual_cnn",
    "small_cnn",
    "timm_config",
    "timm_net",
]
