"""Reads Caffe's binary files, and says in an error where it arose."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import BlobMessage, ModelMessage


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put ``place`` in front of the message of any ``ValueError`` raised inside."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def naming_layer(layer: Message) -> Any:
    """Name ``layer`` in the message of any ``ValueError`` raised inside."""
    return naming(f"layer {layer.name!r} ({layer.type})")


def read_weights(path: Path) -> dict[str, list[Tensor]]:
    """Return the blobs of each layer of a ``.caffemodel`` that has some."""
    with naming(path):
        model = parse_binary(path.read_bytes(), ModelMessage, ".caffemodel")
        weights = {}
        for layer in (*model.layer, *model.layers):
            if layer.blobs:
                with naming(f"layer {layer.name!r}"):
                    weights[layer.name] = [_tensor(blob) for blob in layer.blobs]
        if not weights:
            raise ValueError("it holds no weights. It is cut short, or is not a .caffemodel.")
    return weights


def read_mean(path: Path) -> Tensor:
    """Return the ``(C, H, W)`` image of a ``.binaryproto``."""
    with naming(path):
        mean = _tensor(parse_binary(path.read_bytes(), BlobMessage, ".binaryproto"))
        if mean.ndim < 3 or math.prod(mean.shape[:-3]) != 1:
            raise ValueError(f"expected one mean image, got shape {tuple(mean.shape)}.")
    return mean.reshape(mean.shape[-3:]).float()


def parse_binary(data: bytes, message_class: Any, kind: str) -> Message:
    """Parse one binary message, which the error calls a ``kind``."""
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise ValueError(f"it is truncated or damaged, or is not a binary {kind}.") from None


def _tensor(blob: Message) -> Tensor:
    four_sides = (blob.num, blob.channels, blob.height, blob.width)
    shape = four_sides if any(four_sides) else tuple(blob.shape.dim)
    data, dtype = (blob.double_data, np.float64) if blob.double_data else (blob.data, np.float32)
    values = np.frombuffer(bytearray().join(data), np.dtype(dtype).newbyteorder("<"))
    if len(values) != math.prod(shape) or min(shape, default=1) < 1:
        raise ValueError(f"a blob of shape {shape} holds {len(values)} values. It is damaged.")
    return torch.from_numpy(values.astype(dtype, copy=False)).reshape(shape)
