"""The model of a run: preprocessing, backbone and head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from largemargin.data import ImageFormat
from largemargin.head import MarginHead

if TYPE_CHECKING:
    from largemargin.distributed import ShardedMarginHead


class Model(nn.Module):
    """A classifier that takes raw inputs.

    Images are ``(B, C, H, W)`` in ``image_format``, grey or RGB, with values from 0 to 255 of any
    dtype, as :func:`read_image` returns them. Feature vectors are ``(B, D)``.

    Args:
        preprocess: Turns raw inputs into the backbone's.
        backbone: Returns embeddings ``(B, D)``.
        head: Scores the embeddings.
        class_names: One name for each of the head's classes.
        image_format: The shape of an image, or None if the inputs are feature vectors.
    """

    def __init__(
        self,
        preprocess: nn.Module,
        backbone: nn.Module,
        head: MarginHead,
        *,
        class_names: Sequence[str],
        image_format: ImageFormat | None,
    ) -> None:
        super().__init__()
        self.preprocess = preprocess
        self.backbone = backbone
        self.head: MarginHead | ShardedMarginHead = head
        self.class_names = list(class_names)
        self.image_format = image_format

    def embed(self, inputs: Tensor) -> Tensor:
        """Return the embeddings ``(B, D)`` of raw inputs."""
        return self.backbone(self.preprocess(inputs))

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the logits ``(B, C)`` of raw inputs or, given labels ``(B,)``, the loss."""
        return self.head(self.embed(inputs), labels)


class Standardize(nn.Module):
    """Subtracts a mean and divides by a deviation, both fixed, for each channel or feature."""

    mean: Tensor
    std: Tensor

    def __init__(self, inputs: ImageFormat | int) -> None:
        super().__init__()
        self.input_shape = (inputs,) if isinstance(inputs, int) else inputs.shape
        shape = (inputs,) if isinstance(inputs, int) else (inputs.channels, 1, 1)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def set_statistics(self, mean: Tensor, std: Tensor) -> None:
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(std.where(std > 0, 1).view_as(self.std))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1:] != self.input_shape:
            raise ValueError(
                f"the model takes inputs of shape {self.input_shape}, got {tuple(inputs.shape[1:])}"
            )
        outputs = (inputs.to(self.mean.dtype) - self.mean) / self.std
        return outputs.to(memory_format=torch.channels_last) if outputs.ndim == 4 else outputs
