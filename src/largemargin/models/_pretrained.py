"""A model on a pretrained trunk: its features, whitened, through a residual neck.

Saved runs name this layout, so do not change it.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from largemargin.data import ImageFormat
from largemargin.head import MarginHead
from largemargin.models._model import Model, Standardize
from largemargin.models._residual import ResidualNeck

_SHRINKAGE = 0.7  # Towards no whitening. A few samples a class say little about most directions.
_ROWS = 8192


class PretrainedModel(Model):
    """A `Model` that also takes its trunk's `features` in place of images, to save their cost.

    The trunk stays in eval mode, so small batches never disturb its batch statistics.

    Args:
        trunk: Returns ``(B, width)`` features of standardised images.
        architecture: What `build_trunk` makes such a trunk of.
        make_head: Given the number of the trunk's features, returns the head.
        class_names: One name for each of the head's classes.
        image_format: How the trunk expects its images.
    """

    def __init__(
        self,
        trunk: nn.Module,
        architecture: dict[str, Any],
        make_head: Callable[[int], MarginHead],
        *,
        class_names: Sequence[str],
        image_format: ImageFormat,
    ) -> None:
        width = _feature_width(trunk, image_format)
        head = make_head(width)
        neck = ResidualNeck(width, head.in_features)
        backbone = nn.Sequential(OrderedDict(trunk=trunk, whiten=Whiten(width), neck=neck))
        preprocess = Standardize(image_format)
        super().__init__(
            preprocess, backbone, head, class_names=class_names, image_format=image_format
        )
        self.width, self.architecture = width, architecture
        self.train()

    @property
    def trunk(self) -> nn.Module:
        """The pretrained part."""
        return self.backbone.get_submodule("trunk")

    @property
    def whiten(self) -> "Whiten":
        """What stands between the trunk and the neck."""
        layer = self.backbone.get_submodule("whiten")
        assert isinstance(layer, Whiten)
        return layer

    @property
    def neck(self) -> nn.Module:
        """The trained part before the head."""
        return self.backbone.get_submodule("neck")

    def features(self, images: Tensor) -> Tensor:
        """Return the trunk's features ``(B, width)`` of raw images."""
        return self.trunk(self.preprocess(images))

    def embed(self, inputs: Tensor) -> Tensor:
        """Return the embeddings ``(B, D)`` of raw images, or of their `features`."""
        return self.neck(self.whiten(inputs if inputs.ndim == 2 else self.features(inputs)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.eval()
        return self


def _feature_width(trunk: nn.Module, image_format: ImageFormat) -> int:
    """Return how many features a trunk gives, after checking that it takes such images."""
    try:
        with torch.no_grad():
            return trunk.eval()(torch.zeros(1, *image_format.shape)).shape[1]
    except Exception as error:  # timm's models raise every kind.
        size = f"{image_format.height} x {image_format.width}"
        raise ValueError(f"the backbone does not take {size} images: {error}") from error


class Whiten(nn.Module):
    """Damps the directions in which samples of one class differ, such as pose and light.

    Those are much the same for all classes, so this also helps with classes that come later.
    Until `fit`, it is the identity.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width))

    def fit(self, features: Tensor, labels: Tensor) -> Self:
        """Measure ``features (N, D)`` with ``labels (N,)``. Outputs get a mean square of 1."""
        variances, mean = torch.var_mean(features, dim=0, correction=0)
        spread = variances.mean()
        sizes = labels.bincount().clamp_min(1)[:, None]
        centres = features.new_zeros(len(sizes), len(mean)).index_add_(0, labels, features) / sizes
        within = features.new_zeros(len(mean), len(mean))
        for rows, classes in zip(features.split(_ROWS), labels.split(_ROWS), strict=True):
            offsets = rows - centres[classes]
            within.addmm_(offsets.T, offsets, alpha=1 / len(features))
        identity = torch.eye(len(mean), dtype=within.dtype, device=within.device)
        within *= (1 - _SHRINKAGE) / within.diagonal().mean().clamp_min(1e-6 * spread + 1e-30)
        upper = torch.linalg.cholesky(within + _SHRINKAGE * identity, upper=True)
        self.mean.copy_(mean)
        self.matrix.copy_(torch.linalg.solve_triangular(upper, identity, upper=True))
        probe = features[:: 1 + len(features) // _ROWS].to(self.mean)
        if (size := self(probe).square().mean().sqrt()) > 0:
            self.matrix /= size
        return self

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix
