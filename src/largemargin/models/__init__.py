"""The networks that a run trains."""

from largemargin.models._backbones import paper_cnn, perceptron, small_cnn, timm_config, timm_net
from largemargin.models._digest import model_id, weights_digest
from largemargin.models._export import export_onnx
from largemargin.models._model import Model, Standardize
from largemargin.models._pretrained import PretrainedModel, Whiten
from largemargin.models._published import Published, build_trunk
from largemargin.models._residual import ResidualNeck, residual_cnn

__all__ = [
    "Model",
    "PretrainedModel",
    "Published",
    "ResidualNeck",
    "Standardize",
    "Whiten",
    "build_trunk",
    "export_onnx",
    "model_id",
    "paper_cnn",
    "perceptron",
    "residual_cnn",
    "small_cnn",
    "timm_config",
    "timm_net",
    "weights_digest",
]
