"""What a layer's builder is given, and what it returns."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from largemargin.caffe._fillers import Filler
from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import LAYER_SETTINGS

Shape = tuple[int | None, ...]  # None is a size that no file states, such as the batch's.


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
        return required(self.shape[1] or (self.saved[0].numel() if self.saved else None))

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


def canonical_axis(axis: int, shape: Shape, setting: str = "axis") -> int:
    """Return ``axis`` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{setting} {axis} does not exist in an input of {len(shape)} axes.")
    return axis % len(shape)


def product(sizes: Shape) -> int | None:
    """Return the product of the sizes, if all are known."""
    return math.prod(size or 0 for size in sizes) or None


def common_shape(shapes: list[Shape]) -> Shape:
    """Return the one shape that a layer's bottoms must have."""
    known = [set(sizes) - {None} for sizes in zip(*shapes, strict=False)]
    if len(set(map(len, shapes))) > 1 or any(len(sizes) > 1 for sizes in known):
        raise ValueError(f"its bottoms must have one shape, got {shapes}.")
    return tuple(next(iter(sizes), None) for sizes in known)


def required(size: int | None) -> int:
    if size is None:
        raise ValueError("no file states the size of its input. Pass input_shape=(C, H, W).")
    return size


def positive(options: Message, name: str, least: int = 1) -> int:
    if getattr(options, name) < least:
        raise ValueError(f"{name} must be {least} or more, got {getattr(options, name)}.")
    return getattr(options, name)


def weight_fillers(options: Message) -> list[Filler]:
    return [Filler.of(options, "weight_filler"), Filler.of(options, "bias_filler")]


def along(values: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """Shape ``values`` so that their axes line up with those of ``x`` from ``axis`` on."""
    return values.view(*values.shape, *[1] * (x.ndim - axis - values.ndim))
