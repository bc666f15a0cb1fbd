"""Knowing a model by its weights."""

import hashlib

import torch
from torch import nn

from largemargin.models._model import Model


def weights_digest(*modules: nn.Module, context: object = None) -> str:
    """Return a digest of the modules' weights and buffers, and of the ``repr`` of ``context``."""
    digest = hashlib.sha256(repr(context).encode())
    for module in modules:
        for _, value in sorted(module.state_dict().items()):
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def model_id(model: Model) -> str:
    """Return a name that two models share only if their embeddings can be compared."""
    shape = model.image_format and model.image_format.shape
    return weights_digest(model.preprocess, model.backbone, context=shape)
