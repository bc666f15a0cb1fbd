"""Layers that rearrange, join, cut or sum up blobs."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from largemargin.caffe._layers.site import (
    Built,
    Shape,
    Site,
    canonical_axis,
    common_shape,
    product,
)
from largemargin.caffe._protobuf import choice


def flatten(shape: Shape, axis: int, end_axis: int = -1) -> Built:
    """Return a module that merges the axes from ``axis`` to ``end_axis``."""
    first, last = canonical_axis(axis, shape), canonical_axis(end_axis, shape, "end_axis")
    if last < first:
        raise ValueError(f"end_axis {end_axis} comes before axis {axis}.")
    merged = product(shape[first : last + 1])
    return Built(nn.Flatten(first, last), (*shape[:first], merged, *shape[last + 1 :]))


def reshape(site: Site) -> Built:
    options, shape = site.options, site.shape
    first = canonical_axis(options.axis, (*shape, None))
    end = len(shape) if options.num_axes == -1 else first + options.num_axes
    if not first <= end <= len(shape):
        raise ValueError(f"num_axes: {options.num_axes} does not fit an input of {shape}.")
    dims, old = list(options.shape.dim), shape[first:end]
    # A 0 copies the input's size at its place, and a -1 takes what is left.
    left = product(tuple(size for i, size in enumerate(old) if dims[i : i + 1] != [0]))
    given = math.prod(dim for dim in dims if dim > 0)
    fits = left is None or (left % given == 0 if -1 in dims else left == given)
    if not fits or dims.count(-1) > 1 or min(dims, default=0) < -1 or 0 in dims[len(old) :]:
        raise ValueError(f"shape {dims} does not fit an input of {shape}.")
    new = [left and left // given if dim < 0 else dim or old[i] for i, dim in enumerate(dims)]
    return Built(Reshape(first, end, dims), (*shape[:first], *new, *shape[end:]))


def concat(site: Site) -> Built:
    axis = _axis(site, "concat_dim")
    sizes = [shape[axis] or 0 if axis < len(shape) else 0 for shape in site.shapes]
    others = common_shape([_with_size(shape, axis, None) for shape in site.shapes])
    return Built(Concat(axis), _with_size(others, axis, sum(sizes) if all(sizes) else None))


def slices(site: Site) -> list[Built]:
    axis, points = _axis(site, "slice_dim"), list(site.options.slice_point)
    count, size = len(site.layer.top), site.shape[axis]
    if points:
        sizes = [
            end and end - start for start, end in pairwise([0, *points, size]) if start is not None
        ]
        if len(sizes) != count or any(part is not None and part < 1 for part in sizes):
            raise ValueError(f"slice_point {points} must cut axis {axis} into its {count} tops.")
    elif (size or 0) % count:
        raise ValueError(f"without slice_point, its {count} tops must divide the size {size}.")
    else:
        sizes = [size and size // count] * count
    return [
        Built(Slice(axis, points or count, index), _with_size(site.shape, axis, part))
        for index, part in enumerate(sizes)
    ]


def flip(site: Site) -> Built:
    chosen = {2: site.options.flip_height, 3: site.options.flip_width}
    return Built(Flip([axis for axis in range(len(site.shape)) if chosen.get(axis)]), site.shape)


def reduction(site: Site) -> Built:
    axis = canonical_axis(site.options.axis, site.shape)
    module = Reduction(choice(site.options, "operation"), axis, site.options.coeff)
    return Built(module, site.shape[:axis])


def _axis(site: Site, old_name: str) -> int:
    name = old_name if site.options.HasField(old_name) else "axis"
    return canonical_axis(getattr(site.options, name), site.shape, name)


def _with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


class Reshape(nn.Module):
    """Gives the axes from ``first`` to before ``end`` new sizes. A 0 keeps the old one."""

    def __init__(self, first: int, end: int, dims: list[int]) -> None:
        super().__init__()
        self.first, self.end, self.dims = first, end, dims

    def forward(self, x: Tensor) -> Tensor:
        sizes = [dim or x.shape[axis] for axis, dim in enumerate(self.dims, start=self.first)]
        return x.reshape((*x.shape[: self.first], *sizes, *x.shape[self.end :]))


class Concat(nn.Module):
    """Joins blobs along an axis."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *blobs: Tensor) -> Tensor:
        return torch.cat(blobs, self.axis)


class Slice(nn.Module):
    """One part of a blob, cut at a list of places or into a number of equal parts."""

    def __init__(self, axis: int, cuts: list[int] | int, index: int) -> None:
        super().__init__()
        self.axis, self.cuts, self.index = axis, cuts, index

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.cuts, int):
            return x.unflatten(self.axis, (self.cuts, -1)).select(self.axis, self.index)
        return x.tensor_split(self.cuts, self.axis)[self.index]


class Flip(nn.Module):
    """Mirrors a blob along some axes."""

    def __init__(self, axes: list[int]) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.flip(self.axes)


class Reduction(nn.Module):
    """A sum or the mean over all axes from ``axis`` on, times a coefficient."""

    def __init__(self, operation: str, axis: int, coefficient: float) -> None:
        super().__init__()
        self.operation, self.axis, self.coefficient = operation, axis, coefficient

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(self.axis)
        x = x.abs() if self.operation == "ASUM" else x.square() if self.operation == "SUMSQ" else x
        return self.coefficient * (x.mean(-1) if self.operation == "MEAN" else x.sum(-1))
