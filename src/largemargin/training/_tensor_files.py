"""Safetensors files, written a piece at a time and read where they lie.

The library writes only whole tensors, which no process of a sharded run may hold.
"""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Self

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from largemargin._files import replacing
from largemargin.training._processes import on_first_process, rank, world_size

_PIECE_BYTES = 2**24
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}


class Split(NamedTuple):
    """This process's rows of a tensor. The processes' rows follow each other in their order."""

    own: Tensor
    counts: list[int]  # Of each process.

    @classmethod
    def of(cls, own: Tensor) -> Self:
        counts = [0] * world_size()
        dist.all_gather_object(counts, len(own))
        return cls(own, counts)


Tensors = Mapping[str, Tensor | Split]


def write_tensors(
    opened: Callable[[], AbstractContextManager[IO[bytes]]], tensors: Tensors
) -> None:
    """Write a file that the first process opens. Every process must call this."""
    pieces = _file_pieces(tensors)

    def write() -> None:
        try:
            with opened() as file:
                file.writelines(pieces)
        finally:
            deque(pieces, 0)  # Even if the disk is full, the others wait to send their rows.

    if rank() > 0:
        deque(pieces, 0)
    on_first_process(write)


@contextmanager
def replaced(file: Path) -> Iterator[IO[bytes]]:
    try:
        with replacing(file) as partial, partial.open("wb") as stream:
            yield stream
    except OSError as error:
        raise OSError(f"cannot write {file}: {error}") from error


def map_tensors(file: Path) -> dict[str, Tensor]:
    """Return a file's tensors. Their values are read from the disk only where they are used."""
    try:
        return load_file(file)
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from error


def _file_pieces(tensors: Tensors) -> Iterator[memoryview]:
    """Yield the file's bytes in the first process, to which the others send their rows."""
    own = {name: x.own if isinstance(x, Split) else x for name, x in tensors.items()}
    names = sorted(tensors, key=lambda name: (-own[name].itemsize, name))  # So all are aligned.
    header, start = {}, 0
    for name in names:
        value, like = tensors[name], own[name]
        shape = (sum(value.counts), *like.shape[1:]) if isinstance(value, Split) else like.shape
        span = start, (start := start + math.prod(shape) * like.itemsize)
        header[name] = {"dtype": _DTYPES[like.dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for name in names:
        for piece in _pieces(tensors[name]):
            yield piece.cpu().reshape(-1).view(torch.uint8).numpy().data


def _pieces(value: Tensor | Split) -> Iterator[Tensor]:
    own, counts = value if isinstance(value, Split) else (torch.atleast_1d(value), None)
    each = max(_PIECE_BYTES // max(math.prod(own.shape[1:]) * own.itemsize, 1), 1)
    for start in range(0, len(own) if counts or rank() == 0 else 0, each):
        piece = own.detach()[start : start + each].contiguous()
        if rank() == 0:
            yield piece
        else:
            dist.send(piece, 0)
    for source, count in enumerate(counts[1:] if counts and rank() == 0 else (), 1):
        for start in range(0, count, each):
            dist.recv(piece := own.new_empty(min(each, count - start), *own.shape[1:]), source)
            yield piece
