"""The default networks: residual ones, for images and for feature vectors.

Saved runs name these layouts, so change none of them: add a new name instead.
"""

import math

import torch
from torch import Tensor, nn

from largemargin.data import ImageFormat

_LAST_MAP = 4  # Stages halve the image until no side is longer.
_HIDDEN_UNITS = 512


def residual_cnn(image_format: ImageFormat, embedding_size: int, small: bool) -> nn.Sequential:
    """A stem, then stages of 64, 128 and 256 channels that halve the image, down to 4 x 4 or less.

    A stage is a convolution, a pooling and a residual block of two convolutions.

    Args:
        image_format: The shape of an input.
        embedding_size: The number of outputs.
        small: Halve the image in the stem too, which saves about four fifths of the work.
    """
    channels, height, width = image_format.shape
    shrink = 2 if small and min(height, width) >= 16 else 1
    layers: list[nn.Module] = [_convolution(channels, 32, 5 if small else 3, stride=shrink)]
    channels = 32
    while channels == 32 or max(height, width) > _LAST_MAP * shrink:
        wider = min(2 * channels, 256)
        layers += [_convolution(channels, wider, pool=True), _Block(wider)]
        channels, shrink = wider, 2 * shrink
    values = channels * math.ceil(height / shrink) * math.ceil(width / shrink)
    neck = nn.Linear(values, embedding_size, bias=False), nn.BatchNorm1d(embedding_size)
    return nn.Sequential(*layers, _FlattenChannelsLast(), *neck)


class ResidualNeck(nn.Module):
    """Standardised feature vectors plus a learnt correction, which starts at zero.

    Training therefore starts from what the features already know, also of classes that it never
    sees. Weight decay fades the features out where the correction serves better.

    Args:
        in_features: The width of an input.
        embedding_size: The number of outputs. If that is not ``in_features``, the features pass
            through a random orthogonal map first.
    """

    def __init__(self, in_features: int, embedding_size: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.1)
        self.shortcut: nn.Module
        if embedding_size == in_features:
            self.shortcut = _Gain(in_features)
        else:
            self.shortcut = nn.Linear(in_features, embedding_size, bias=False)
            nn.init.orthogonal_(
                self.shortcut.weight, math.sqrt(max(1, embedding_size / in_features))
            )
        last = nn.Linear(_HIDDEN_UNITS, embedding_size, bias=False)
        nn.init.zeros_(last.weight)
        self.correction = nn.Sequential(
            nn.Linear(in_features, _HIDDEN_UNITS, bias=False),
            nn.BatchNorm1d(_HIDDEN_UNITS),
            nn.ReLU(inplace=True),
            nn.Dropout(0.3),
            last,
        )
        self.norm = nn.BatchNorm1d(embedding_size)

    def forward(self, features: Tensor) -> Tensor:
        """Return the embeddings ``(B, embedding_size)`` of ``features (B, in_features)``."""
        features = self.dropout(features)
        return self.norm(self.shortcut(features) + self.correction(features))


class _Gain(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))

    def forward(self, features: Tensor) -> Tensor:
        return features * self.weight


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*(_convolution(channels, channels) for _ in range(2)))

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.branch(maps)


class _FlattenChannelsLast(nn.Module):
    # `nn.Flatten` would hand the last block a gradient in another layout, at a tenth of a step.
    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


def _convolution(
    channels: int, wider: int, size: int = 3, stride: int = 1, pool: bool = False
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, wider, size, stride, padding=size // 2, bias=False),
        *([nn.MaxPool2d(2, ceil_mode=True)] if pool else []),
        nn.BatchNorm2d(wider),
        nn.ReLU(inplace=True),
    )
