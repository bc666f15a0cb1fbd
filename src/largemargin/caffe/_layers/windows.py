"""Layers that slide a window over an image or its channels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from largemargin.caffe._fillers import LazyConvolution
from largemargin.caffe._layers.site import (
    Built,
    Shape,
    Site,
    canonical_axis,
    positive,
    required,
    weight_fillers,
)
from largemargin.caffe._protobuf import Message, choice

_Pair = tuple[int, int]


def convolution(site: Site) -> Built:
    options, sides = site.options, _image_sides(site)
    if canonical_axis(options.axis, site.shape) != 1:
        raise ValueError(f"axis: {options.axis} is not supported, only 1.")
    kernel, stride, pad = _window(site)
    dilation = _two_sides(options, "dilation", default=1, least=1)
    outputs, groups = positive(options, "num_output"), positive(options, "group")
    inputs = site.shape[1] or (site.saved[0].shape[1:2].numel() * groups if site.saved else None)
    if outputs % groups or (inputs or 0) % groups:
        raise ValueError(f"group: {groups} must divide num_output and its input's channels.")
    settings = (outputs, kernel, stride, pad, dilation, groups, options.bias_term)
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    counts = map(_windows, sides, reach, stride, pad)
    return Built(
        nn.Conv2d(inputs, *settings) if inputs else LazyConvolution(*settings),
        (site.shape[0], outputs, *counts),
        weight_fillers(options),
    )


def pooling(site: Site) -> Built:
    options, sides = site.options, _image_sides(site)
    method = choice(options, "pool")
    if method == "STOCHASTIC":
        raise ValueError("pool: STOCHASTIC is not supported, only MAX and AVE.")
    if options.global_pooling:
        pads = _two_sides(options, "pad", default=0, least=0)
        if options.kernel_size or options.kernel_h or options.kernel_w or any(pads):
            raise ValueError("global_pooling goes with no kernel size and no pad.")
        whole = nn.AdaptiveMaxPool2d(1) if method == "MAX" else nn.AdaptiveAvgPool2d(1)
        return Built(whole, (*site.shape[:2], 1, 1))
    kernel, stride, pad = _window(site)
    if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
        raise ValueError(f"pad must be less than kernel_size, got {pad} and {kernel}.")
    rounding = choice(options, "round_mode")
    round_up = rounding != "FLOOR"
    # Caffe drops a last window that starts past the image only if the layer pads.
    pool = _Pool(method, kernel, stride, pad, round_up, inside=any(pad) or rounding != "CEIL")
    shape = (*site.shape[:2], *pool.counts(sides))
    overshoots = not pool.inside and (stride[0] > kernel[0] or stride[1] > kernel[1])
    if overshoots or 2 * pad[0] > kernel[0] or 2 * pad[1] > kernel[1]:
        return Built(Pooling(pool), shape)
    native = nn.MaxPool2d if method == "MAX" else nn.AvgPool2d
    return Built(native(kernel, stride, pad, ceil_mode=round_up), shape)


def local_response(site: Site) -> Built:
    options, _ = site.options, _image_sides(site)
    if positive(options, "local_size") % 2 == 0:
        raise ValueError(f"local_size must be odd, got {options.local_size}.")
    settings = (options.local_size, options.alpha, options.beta)
    if choice(options, "norm_region") == "WITHIN_CHANNEL":
        return Built(WithinChannelNorm(*settings), site.shape)
    return Built(nn.LocalResponseNorm(*settings, options.k), site.shape)


@dataclass(frozen=True)
class _Pool:
    method: str
    kernel: _Pair
    stride: _Pair
    pad: _Pair
    round_up: bool
    inside: bool  # Whether every window must start inside the image.

    def counts(self, sides: Shape) -> list[int | None]:
        counts = []
        for size, kernel, stride, pad in zip(
            sides, self.kernel, self.stride, self.pad, strict=True
        ):
            count = _windows(size, kernel, stride, pad, self.round_up)
            if size and count and self.inside and (count - 1) * stride >= size + pad:
                count -= 1
            counts.append(count)
        return counts


class Pooling(nn.Module):
    """What PyTorch's pooling lacks: a pad over half the kernel, and a window past the image."""

    def __init__(self, settings: _Pool) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, x: Tensor) -> Tensor:
        pool = self.settings
        height, width = map(required, pool.counts(x.shape[2:]))
        top, left = pool.pad
        empty = torch.finfo(x.dtype).min if pool.method == "MAX" else 0.0
        reduce = functional.max_pool2d if pool.method == "MAX" else functional.avg_pool2d
        padded = functional.pad(x, (left, left, top, top), value=empty)
        y = reduce(padded, pool.kernel, pool.stride, ceil_mode=pool.round_up)
        # A negative amount crops.
        return functional.pad(y, (0, width - y.shape[3], 0, height - y.shape[2]), value=empty)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self.settings).items())


class WithinChannelNorm(nn.LocalResponseNorm):
    """Local response normalisation over a square of one channel."""

    def forward(self, x: Tensor) -> Tensor:
        energy = functional.avg_pool2d(x.square(), self.size, 1, self.size // 2)
        return x * (1 + self.alpha * energy) ** -self.beta


def _two_sides(options: Message, name: str, default: int, least: int) -> _Pair:
    """Read a window's setting, which is given once, once a side, or as ``*_h`` and ``*_w``."""
    given = {entry.name: value for entry, value in options.ListFields()}
    sides = [f"{name.removesuffix('_size')}_{side}" for side in "hw"]
    values = given.get(name, default)
    if any(side in given for side in sides):
        if name in given:
            raise ValueError(f"give {name}, or {sides[0]} and {sides[1]}, but not both.")
        values = [given.get(side, 0) for side in sides]
    values = [values] if isinstance(values, int) else list(values)
    if len(values) > 2 or min(values) < least:
        raise ValueError(f"{name} must be one or two numbers from {least} up, got {values}.")
    return values[0], values[-1]


def _window(site: Site) -> tuple[_Pair, _Pair, _Pair]:
    """Return the kernel, the stride and the padding."""
    return (
        _two_sides(site.options, "kernel_size", default=0, least=1),
        _two_sides(site.options, "stride", default=1, least=1),
        _two_sides(site.options, "pad", default=0, least=0),
    )


def _image_sides(site: Site) -> Shape:
    if len(site.shape) != 4:
        raise ValueError(f"its bottom must be (N, C, H, W), got {len(site.shape)} axes.")
    return site.shape[2:]


def _windows(
    size: int | None, kernel: int, stride: int, pad: int, round_up: bool = False
) -> int | None:
    """Count the places of a window along one side."""
    if size is None:
        return None
    steps = (size + 2 * pad - kernel + round_up * (stride - 1)) // stride
    if steps < 0:
        raise ValueError(f"kernel_size: a window of {kernel} does not fit an input of size {size}.")
    return steps + 1
