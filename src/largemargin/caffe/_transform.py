"""A data layer's ``transform_param``."""

import torch
from torch import Tensor, nn

from largemargin.caffe._protobuf import Message
from largemargin.data import ImageFormat


class Transform(nn.Module):
    """Turns RGB pixels into a net's input: BGR, less the mean, cropped, mirrored and scaled.

    If ``random``, each image is cropped at a random place, and mirrored half the time if the
    settings say so. Otherwise its centre is taken.
    """

    mean: Tensor

    def __init__(self, settings: Message, image_format: ImageFormat, *, random: bool) -> None:
        super().__init__()
        channels, height, width = image_format.shape
        if not 0 <= settings.crop_size <= min(height, width):
            raise ValueError(
                f"crop_size {settings.crop_size} does not fit images of {height} x {width}."
            )
        if settings.mean_value and settings.mean_file:
            raise ValueError("give mean_file or mean_value, not both.")
        if len(settings.mean_value) not in (0, 1, channels):
            raise ValueError(
                f"give one mean_value, or one for each of the images' {channels} channels, "
                f"got {len(settings.mean_value)}."
            )
        self.output_shape = (channels, settings.crop_size or height, settings.crop_size or width)
        self.scale, self.mirror, self.random = settings.scale, settings.mirror, random
        means = torch.tensor(list(settings.mean_value) or [0.0]).view(-1, 1, 1)
        self.register_buffer("mean", means.expand(image_format.shape).contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1:] != self.mean.shape:
            raise ValueError(
                f"the model takes inputs of shape {tuple(self.mean.shape)}, "
                f"got {tuple(pixels.shape[1:])}"
            )
        x = (pixels.flip(1).to(self.mean.dtype) - self.mean) * self.scale
        for axis in (2, 3):
            size = self.output_shape[axis - 1]
            spare = x.shape[axis] - size
            if self.random and spare:
                starts = torch.randint(spare + 1, (len(x), 1, 1, 1)).to(x.device)
                offsets = torch.arange(size, device=x.device).view(-1, *[1] * (3 - axis))
                x = x.take_along_dim(starts + offsets, axis)
            else:
                x = x.narrow(axis, spare // 2, size)
        if self.random and self.mirror:
            x = x.where(torch.rand(len(x), 1, 1, 1).to(x.device) < 0.5, x.flip(3))
        return x
