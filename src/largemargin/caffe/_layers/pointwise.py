"""Layers that keep their input's shape and treat its values one by one, and the softmax."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor, nn

from largemargin import softmax
from largemargin.caffe._fillers import Filler
from largemargin.caffe._layers.site import (
    Built,
    Site,
    along,
    canonical_axis,
    common_shape,
    product,
    required,
)
from largemargin.caffe._protobuf import choice

_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PROD": torch.mul,
    "MAX": torch.maximum,
}


def relu(site: Site) -> Built:
    slope = site.options.negative_slope
    return Built(nn.LeakyReLU(slope) if slope else nn.ReLU(), site.shape)


def prelu(site: Site) -> Built:
    module = nn.PReLU(1 if site.options.channel_shared else site.channels())
    return Built(module, site.shape, [Filler.of(site.options, "filler", otherwise=0.25)])


def dropout(site: Site) -> Built:
    if not 0 <= (ratio := site.options.dropout_ratio) < 1:
        raise ValueError(f"dropout_ratio must be at least 0 and below 1, got {ratio:g}.")
    return Built(nn.Dropout(ratio), site.shape)


def power(site: Site) -> Built:
    return Built(Power(site.options.power, site.options.scale, site.options.shift), site.shape)


def scale(site: Site) -> Built:
    options = site.options
    axis = canonical_axis(options.axis, site.shape)
    if len(site.shapes) == 2:
        if options.bias_term or options.HasField("min_value") or options.HasField("max_value"):
            raise ValueError("bias_term, min_value and max_value need a Scale of one bottom.")
        common_shape([site.shape[axis : axis + len(site.shapes[1])], site.shapes[1]])
        return Built(ScaleBy(axis), site.shape)
    end = len(site.shape) if options.num_axes == -1 else axis + options.num_axes
    if not axis <= end <= len(site.shape):
        raise ValueError(f"num_axes: {options.num_axes} does not fit an input of {site.shape}.")
    sizes = (site.channels(),) if (axis, end) == (1, 2) else site.shape[axis:end]
    bounds = (
        options.min_value if options.HasField("min_value") else -math.inf,
        options.max_value if options.HasField("max_value") else math.inf,
    )
    module = Scale(tuple(map(required, sizes)), axis, options.bias_term, bounds)
    filler = Filler.of(options, "filler", otherwise=1.0)
    frozen = any(spec.lr_mult == 0 for spec in site.layer.param[:1])
    level = all(blob.min() == blob.max() for blob in site.saved[:1])
    module.uniform = module.weight.numel() == 1 or (frozen and level and filler.type == "constant")
    return Built(module, site.shape, [filler, Filler.of(options, "bias_filler")])


def channel_scale(site: Site) -> Built:
    common_shape([(product(site.shape[2:]),), (product(site.shapes[1][1:]),)])
    return Built(ChannelScale(), site.shape)


def eltwise(site: Site) -> Built:
    operation, coefficients = choice(site.options, "operation"), tuple(site.options.coeff)
    if coefficients and (operation != "SUM" or len(coefficients) != len(site.shapes)):
        raise ValueError("coeff goes with operation SUM, once for each bottom.")
    return Built(Eltwise(operation, coefficients), common_shape(site.shapes))


def probabilities(site: Site) -> Built:
    return Built(Softmax(canonical_axis(site.options.axis, site.shape)), site.shape)


class Power(nn.Module):
    """``(shift + scale * x) ** power``."""

    def __init__(self, power: float, scale: float, shift: float) -> None:
        super().__init__()
        self.power, self.scale, self.shift = power, scale, shift

    def forward(self, x: Tensor) -> Tensor:
        return (self.shift + self.scale * x) ** self.power

    def extra_repr(self) -> str:
        return f"power={self.power:g}, scale={self.scale:g}, shift={self.shift:g}"


class Scale(nn.Module):
    """A learned factor within ``bounds``, and perhaps a bias, for each position along some axes."""

    uniform = False  # Whether every position has the same factor, and always will.

    def __init__(
        self, shape: tuple[int, ...], axis: int, bias: bool, bounds: tuple[float, float]
    ) -> None:
        super().__init__()
        self.axis, self.bounds = axis, bounds
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        factor: Tensor = self.weight
        if self.bounds != (-math.inf, math.inf):  # A factor past a bound still gets a gradient.
            factor = factor + (factor.clamp(*self.bounds) - factor).detach()
        factor = along(factor, x, self.axis)
        if self.bias is None:
            return x * factor
        return along(self.bias, x, self.axis).addcmul(x, factor)

    def as_number(self) -> "Scale":
        """Return a uniform layer as one that fits any input."""
        if self.weight.numel() == 1:
            return self
        number = Scale((), 0, False, self.bounds)
        number.weight = nn.Parameter(self.weight.detach().flatten()[0].clone(), requires_grad=False)
        number.uniform = True
        return number

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, axis={self.axis}, bias={self.bias is not None}"


class ScaleBy(nn.Module):
    """Multiplies one blob by another, whose axes line up with its own from ``axis`` on."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor, factor: Tensor) -> Tensor:
        return x * along(factor, x, self.axis)


class ChannelScale(nn.Module):
    """Multiplies all channels of a sample, at each place, by one value of another blob."""

    def forward(self, x: Tensor, factor: Tensor) -> Tensor:
        return x * factor.reshape(x.shape[0], 1, *x.shape[2:])


class Eltwise(nn.Module):
    """The weighted sum, the product or the maximum of blobs of one shape."""

    def __init__(self, operation: str, coefficients: tuple[float, ...]) -> None:
        super().__init__()
        self.operation, self.coefficients = operation, coefficients

    def forward(self, *blobs: Tensor) -> Tensor:
        if self.coefficients:
            blobs = tuple(c * blob for c, blob in zip(self.coefficients, blobs, strict=True))
        return reduce(_OPERATIONS[self.operation], blobs)

    def extra_repr(self) -> str:
        return ", ".join((self.operation, *map(str, self.coefficients)))


class Softmax(nn.Module):
    """The softmax along one axis."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.axis)
