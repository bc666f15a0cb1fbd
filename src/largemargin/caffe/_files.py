"""Reads Caffe's text and binary files, and refuses what we cannot honour."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from torch import Tensor

from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import (
    COMMON_SETTINGS,
    LAYER_SETTINGS,
    BlobMessage,
    ModelMessage,
    NetMessage,
    SolverMessage,
)

# For each kind of text file: the kind that gets mistaken for it, and what to say then.
_MIX_UPS = {
    NetMessage: (SolverMessage, "expected a net, got a solver. Give the net that it names."),
    SolverMessage: (NetMessage, "expected a solver, got a net. Give the solver that names it."),
}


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


def read_text(path: Path, kind: str) -> str:
    """Return the text of a file, which the error calls a ``kind``."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"expected a {kind} saved as UTF-8, got other bytes.") from None


def read_prototxt(path: Path, message_class: Any) -> Message:
    """Parse a net's or a solver's file."""
    with naming(path):
        return parse_prototxt(read_text(path, ".prototxt"), message_class)


def parse_prototxt(text: str, message_class: Any) -> Message:
    """Parse the text of a net or a solver."""
    try:
        message = text_format.Parse(text, message_class())
    except text_format.ParseError as error:
        other_class, mix_up = _MIX_UPS[message_class]
        with suppress(text_format.ParseError):
            text_format.Parse(text, other_class())
            raise ValueError(mix_up) from None
        # An unknown layer type says more than the unknown setting that comes with it.
        with suppress(text_format.ParseError):
            _check_layers(text_format.Parse(text, message_class(), allow_unknown_field=True))
        raise ValueError(_explain(error)) from None
    _check_layers(message)
    return message


def _explain(error: text_format.ParseError) -> str:
    where = f"line {error.GetLine()}: " if error.GetLine() else ""
    unknown = re.search(r'has no field named "(\w+)"', str(error))
    if unknown is None:
        return f"{where}the text is cut short or malformed ({str(error)[-200:]})."
    if unknown[1] == "layers":
        return f"{where}the old 'layers' syntax is not supported. Write 'layer', with quoted types."
    return f"{where}the setting {unknown[1]!r} is not supported here."


def _check_layers(message: Message) -> None:
    for layer in (message if isinstance(message, NetMessage) else message.net_param).layer:
        with naming_layer(layer):
            if layer.type not in LAYER_SETTINGS:
                raise ValueError(
                    f"this type is not supported. These are: {', '.join(sorted(LAYER_SETTINGS))}."
                )
            for field, _ in layer.ListFields():
                if field.name not in COMMON_SETTINGS | LAYER_SETTINGS[layer.type]:
                    raise ValueError(f"{field.name} is not supported in this type of layer.")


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
