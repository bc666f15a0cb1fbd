"""Networks from a standardised input to an embedding.

Saved runs name these layouts, so change none of them: add a new name instead.
"""

import math
from typing import Any

import torch
from torch import nn

from largemargin.data import ImageFormat


def small_cnn(image_format: ImageFormat, embedding_size: int) -> nn.Sequential:
    """A 5 x 5 stem, then 3 x 3 convolutions that each halve the image, down to 2 x 2 or 3 x 3."""
    channels, height, width = image_format.shape
    stride = 2 if min(height, width) >= 16 else 1
    layers = [nn.Conv2d(channels, 32, 5, stride, padding=2, bias=False), *_activation(32)]
    channels, height, width = 32, math.ceil(height / stride), math.ceil(width / stride)
    stage = 0
    while max(height, width) > 3:
        wider = min(max(64, 32 << stage), 256)
        # Pooling is more accurate, but on the largest map a stride does as well for a quarter.
        strided = stage == 0 and max(height, width) > 8
        layers.append(nn.Conv2d(channels, wider, 3, 2 if strided else 1, padding=1, bias=False))
        if not strided:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += _activation(wider)
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
        stage += 1
    return nn.Sequential(*layers, nn.Flatten(), *_neck(channels * height * width, embedding_size))


def paper_cnn(image_format: ImageFormat, embedding_size: int, depth: int) -> nn.Sequential:
    """The authors' net: a stem, then three stages of ``depth`` convolutions and a pooling."""
    channels, height, width = image_format.shape
    layers = [nn.Conv2d(channels, 64, 3, padding=1, bias=False), *_activation(64)]
    channels = 64
    for wider in (64, 128, 256):
        for _ in range(depth):
            layers += [nn.Conv2d(channels, wider, 3, padding=1, bias=False), *_activation(wider)]
            channels = wider
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    neck = _neck(channels * height * width, embedding_size)
    net = nn.Sequential(*layers, nn.Flatten(), *neck, nn.ReLU(inplace=True))
    for layer in net:
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight)
    return net


def perceptron(in_features: int, embedding_size: int, hidden: bool) -> nn.Sequential:
    """A projection of feature vectors, with or without a hidden layer of 512 units."""
    if not hidden:
        return nn.Sequential(*_neck(in_features, embedding_size))
    first = _neck(in_features, 512)
    return nn.Sequential(*first, nn.ReLU(inplace=True), *_neck(512, embedding_size))


def timm_config(name: str) -> Any:
    """Return a timm model's input size, mean and deviation, without building it."""
    import timm  # Slow to import.

    # Registered names only: `hf-hub:` would let a run folder choose what is downloaded.
    if not timm.is_model(name):
        raise ValueError(
            "the backbone must be residual-small, residual, small, paper-mnist, paper-cifar10, "
            f"residual-mlp, mlp, linear or one of timm.list_models(), got {name!r}"
        )
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise ValueError(str(error)) from error


def timm_net(
    name: str, image_format: ImageFormat, embedding_size: int, pretrained: bool
) -> nn.Sequential:
    """A timm model without its classifier, and then a projection."""
    fixed_size = timm_config(name).fixed_input_size
    import timm

    options: dict[str, Any] = {"img_size": image_format.shape[1:]} if fixed_size else {}
    try:
        trunk = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
        with torch.no_grad():
            width = trunk.eval()(torch.zeros(1, *image_format.shape)).shape[1]
    except Exception as error:  # The hub's client and timm's models raise every kind.
        source = "download or build" if pretrained else "build"
        size = f"{image_format.height} x {image_format.width}"
        raise ValueError(f"cannot {source} {name} for {size} images: {error}") from error
    return nn.Sequential(trunk.train(), *_neck(width, embedding_size))


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _neck(in_features: int, out_features: int) -> list[nn.Module]:
    return [nn.Linear(in_features, out_features, bias=False), nn.BatchNorm1d(out_features)]
