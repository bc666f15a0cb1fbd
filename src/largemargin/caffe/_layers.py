"""Turns one layer's settings into a module, and works out the shape of its output."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from largemargin import InverseDecay, LSoftmax, MarginHead, SphereFace
from largemargin.caffe import _modules
from largemargin.caffe._fillers import Filler, LazyConvolution, LazyInnerProduct
from largemargin.caffe._protobuf import Message, choice
from largemargin.caffe._schema import LAYER_SETTINGS

Shape = tuple[int | None, ...]  # None is a size that no file states, such as the batch's.
MARGINS = {"LargeMarginInnerProduct": LSoftmax, "MarginInnerProduct": SphereFace}


@dataclass(frozen=True)
class Site:
    """A layer, and what its place in the net tells about it."""

    layer: Message
    shapes: list[Shape]  # Of its bottoms.
    saved: list[Tensor]  # Its blobs in the .caffemodel, if any.
    phase: str
    ignore_label: int

    @property
    def options(self) -> Message:
        return options_of(self.layer)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def channels(self) -> int:
        """The size of axis 1, for a layer whose first blob has one value for each channel."""
        return _required(self.shape[1] or (self.saved[0].numel() if self.saved else None))

    def width(self) -> int | None:
        """The size of the last axis, for a layer whose first blob is a matrix."""
        return self.shape[-1] or (self.saved[0].shape[-1:].numel() if self.saved else None)


@dataclass(frozen=True)
class Built:
    """A layer's module, its output's shape and the fillers of its parameters."""

    module: nn.Module
    shape: Shape
    fillers: list[Filler] = field(default_factory=list)


def options_of(layer: Message) -> Message:
    """Return the message of settings that belongs to the layer's type."""
    return getattr(layer, list(LAYER_SETTINGS[layer.type])[-1])


def canonical_axis(axis: int, shape: Shape) -> int:
    """Return ``axis`` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} does not exist in an input of {len(shape)} axes.")
    return axis % len(shape)


def flatten(shape: Shape, axis: int, end_axis: int = -1) -> Built:
    """Return a module that merges the axes from ``axis`` to ``end_axis``."""
    first, last = canonical_axis(axis, shape), canonical_axis(end_axis, shape)
    if last < first:
        raise ValueError(f"end_axis {end_axis} comes before axis {axis}.")
    merged = math.prod(size or 0 for size in shape[first : last + 1]) or None
    return Built(nn.Flatten(first, last), (*shape[:first], merged, *shape[last + 1 :]))


def _required(size: int | None) -> int:
    if size is None:
        raise ValueError("no file states the size of its input. Pass input_shape=(C, H, W).")
    return size


def _positive(options: Message, name: str) -> int:
    if getattr(options, name) < 1:
        raise ValueError(f"{name} must be 1 or more, got {getattr(options, name)}.")
    return getattr(options, name)


def _two_sides(options: Message, name: str, default: int, least: int) -> tuple[int, int]:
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


def _window(site: Site) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    """Return the kernel, the stride and the padding."""
    return (
        _two_sides(site.options, "kernel_size", default=0, least=1),
        _two_sides(site.options, "stride", default=1, least=1),
        _two_sides(site.options, "pad", default=0, least=0),
    )


def _image_sides(site: Site) -> Shape:
    if len(site.shape) != 4:
        raise ValueError(f"only (N, C, H, W) inputs are supported, got {len(site.shape)} axes.")
    return site.shape[2:]


def _windows(size: int | None, kernel: int, stride: int, pad: int, round_up: bool) -> int | None:
    """Count the places of a window along one side."""
    if size is None:
        return None
    steps = (size + 2 * pad - kernel + round_up * (stride - 1)) // stride
    if steps < 0:
        raise ValueError(f"its window of {kernel} does not fit an input of size {size}.")
    return steps if round_up and steps * stride >= size + pad else steps + 1


def _weight_fillers(options: Message) -> list[Filler]:
    return [Filler.of(options.weight_filler), Filler.of(options.bias_filler)]


def _convolution(site: Site) -> Built:
    options, sides = site.options, _image_sides(site)
    if canonical_axis(options.axis, site.shape) != 1:
        raise ValueError(f"axis: {options.axis} is not supported, only 1.")
    kernel, stride, pad = _window(site)
    dilation = _two_sides(options, "dilation", default=1, least=1)
    outputs, groups = _positive(options, "num_output"), _positive(options, "group")
    inputs = site.shape[1] or (site.saved[0].shape[1:2].numel() * groups if site.saved else None)
    settings = (outputs, kernel, stride, pad, dilation, groups, options.bias_term)
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    return Built(
        nn.Conv2d(inputs, *settings) if inputs else LazyConvolution(*settings),
        (site.shape[0], outputs, *map(_windows, sides, reach, stride, pad, (False, False))),
        _weight_fillers(options),
    )


def _pooling(site: Site) -> Built:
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
    if 2 * pad[0] > kernel[0] or 2 * pad[1] > kernel[1]:
        raise ValueError(f"a pad over half the kernel is not supported, got {pad} and {kernel}.")
    round_up = choice(options, "round_mode") == "CEIL"
    pool = nn.MaxPool2d if method == "MAX" else nn.AvgPool2d
    return Built(
        pool(kernel, stride, pad, ceil_mode=round_up),
        (*site.shape[:2], *map(_windows, sides, kernel, stride, pad, (round_up, round_up))),
    )


def _inner_product(site: Site) -> Built:
    options, inputs = site.options, site.width()
    if options.transpose:
        raise ValueError("transpose: true is not supported.")
    settings = (_positive(options, "num_output"), options.bias_term)
    return Built(
        nn.Linear(inputs, *settings) if inputs else LazyInnerProduct(*settings),
        (*site.shape[:-1], options.num_output),
        _weight_fillers(options),
    )


def _margin(site: Site) -> Built:
    options = site.options
    schedule = InverseDecay(
        options.base, options.gamma, options.power, options.lambda_min, options.iteration
    )
    head = MarginHead(
        _required(site.width()),
        _positive(options, "num_output"),
        MARGINS[site.layer.type](options.type + 1, anneal=schedule),
        ignore_index=site.ignore_label,
    )
    return Built(head, (*site.shape[:-1], options.num_output), [Filler.of(options.weight_filler)])


def _bn(site: Site) -> Built:
    options = site.options
    module = _modules.BN(site.channels(), options.momentum, options.eps, options.frozen)
    fillers = [Filler.of(options.slope_filler), Filler.of(options.bias_filler)]
    return Built(module, site.shape, fillers)


def _batch_norm(site: Site) -> Built:
    options = site.options
    # A setting that is the phase's default anyway leaves train() and eval() in charge.
    forced = options.HasField("use_global_stats") and options.use_global_stats != (
        site.phase == "TEST"
    )
    module = _modules.BatchNorm(
        site.channels(),
        options.moving_average_fraction,
        options.eps,
        options.use_global_stats if forced else None,
    )
    return Built(module, site.shape)


def _scale(site: Site) -> Built:
    options = site.options
    axis = canonical_axis(options.axis, site.shape)
    end = len(site.shape) if options.num_axes == -1 else axis + options.num_axes
    if not axis <= end <= len(site.shape):
        raise ValueError(f"num_axes: {options.num_axes} does not fit an input of {site.shape}.")
    sizes = (site.channels(),) if (axis, end) == (1, 2) else site.shape[axis:end]
    module = _modules.Scale(tuple(map(_required, sizes)), axis, options.bias_term)
    filler = Filler.of(options.filler) if options.HasField("filler") else Filler(value=1.0)
    return Built(module, site.shape, [filler, Filler.of(options.bias_filler)])


def _relu(site: Site) -> Built:
    slope = site.options.negative_slope
    return Built(nn.LeakyReLU(slope) if slope else nn.ReLU(), site.shape)


def _prelu(site: Site) -> Built:
    options = site.options
    filler = Filler.of(options.filler) if options.HasField("filler") else Filler(value=0.25)
    return Built(nn.PReLU(1 if options.channel_shared else site.channels()), site.shape, [filler])


def _eltwise(site: Site) -> Built:
    operation, coefficients = choice(site.options, "operation"), tuple(site.options.coeff)
    if coefficients and (operation != "SUM" or len(coefficients) != len(site.shapes)):
        raise ValueError("coeff goes with operation SUM, once for each bottom.")
    known = [set(sizes) - {None} for sizes in zip(*site.shapes, strict=False)]
    if len(set(map(len, site.shapes))) > 1 or any(len(sizes) > 1 for sizes in known):
        raise ValueError(f"its bottoms must have one shape, got {site.shapes}.")
    shape = tuple(next(iter(sizes), None) for sizes in known)
    return Built(_modules.Eltwise(operation, coefficients), shape)


BUILDERS: dict[str, Callable[[Site], Built]] = {
    "Convolution": _convolution,
    "Pooling": _pooling,
    "InnerProduct": _inner_product,
    **dict.fromkeys(MARGINS, _margin),
    "BN": _bn,
    "BatchNorm": _batch_norm,
    "Scale": _scale,
    "ReLU": _relu,
    "PReLU": _prelu,
    "Eltwise": _eltwise,
    "Dropout": lambda site: Built(nn.Dropout(site.options.dropout_ratio), site.shape),
    "Flatten": lambda site: flatten(site.shape, site.options.axis, site.options.end_axis),
    "Softmax": lambda site: Built(
        _modules.Softmax(canonical_axis(site.options.axis, site.shape)), site.shape
    ),
}
