"""Caffe's LMDB data sets, read on demand."""

import hashlib
import math
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import lmdb
import numpy as np

from largemargin.caffe._files import naming, parse_binary
from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import DatumMessage
from largemargin.data import Samples

# LMDB forbids opening a file twice in one process, as a net whose phases share a source would.
_OPEN: WeakValueDictionary[Path, Any] = WeakValueDictionary()


def read_lmdb(path: str | PathLike[str]) -> Samples:
    """Open a folder that Caffe's ``convert_imageset`` or one of its kind wrote.

    The labels are read now, and the pixels when they are asked for, as grey or RGB.

    Args:
        path: The folder that holds ``data.mdb``. Its records are all encoded images, or all raw
            8-bit images of one shape.
    """
    keys, labels, shapes = [], [], set()
    with naming(path):
        try:
            database = _Database(Path(path).resolve())
            with database.handle.begin() as records:
                for key, value in records.cursor():
                    with naming(f"record {key!r}"):
                        datum = parse_binary(value, DatumMessage, "Datum")
                        shapes.add("encoded" if datum.encoded else _raw_shape(datum))
                    keys.append(key)
                    labels.append(datum.label)
        except lmdb.Error as error:
            raise ValueError(f"it is damaged or is not an LMDB folder ({error}).") from None
        if len(shapes) != 1:
            found = ", ".join(sorted(map(str, shapes))[:3]) or "no record"
            raise ValueError(f"expected images of one shape, got {found}.")
    shape = shapes.pop()
    images: Any
    if isinstance(shape, tuple):
        images = _RawImages(database, np.array(keys, dtype=object), shape)
    else:
        images = np.array([_EncodedImage(database, key) for key in keys], dtype=object)
    names = [key.decode(errors="replace") for key in keys]
    return _LmdbSamples.from_arrays(images, np.array(labels), names)


class _LmdbSamples(Samples):
    def select(self, rows: np.ndarray) -> Samples:
        """Choose among the keys, and leave the pixels on disk."""
        images: Any = self.inputs
        raw = isinstance(images, _RawImages)
        chosen = replace(images, keys=images.keys[rows]) if raw else images[rows]
        return _LmdbSamples(chosen, self.labels[rows], self.class_names, self.names[rows])

    def fingerprint(self) -> str:
        """Digest the keys in place of the pixels, which need not fit in memory."""
        entries = zip(self.names, self.label_names, strict=True)
        return hashlib.sha256(repr(list(entries)).encode()).hexdigest()[:32]


class _Database:
    """An open LMDB that can be sent to a worker process."""

    def __init__(self, path: Path) -> None:
        if (handle := _OPEN.get(path)) is None:
            # Without locks, read-only folders work, and forked readers can share the handle.
            handle = _OPEN[path] = lmdb.open(str(path), readonly=True, lock=False, readahead=False)
        # Reading a mapped page past the file's end would kill the process.
        needed = (handle.info()["last_pgno"] + 1) * handle.stat()["psize"]
        if (size := (path / "data.mdb").stat().st_size) < needed:
            raise ValueError(f"data.mdb is truncated: it has {size} of {needed} bytes.")
        self.path, self.handle = path, handle

    def __reduce__(self) -> tuple[Any, ...]:
        return _Database, (self.path,)

    def image_bytes(self, key: bytes) -> bytes:
        with self.handle.begin() as records:
            return DatumMessage.FromString(records.get(key)).data


@dataclass(frozen=True, slots=True)
class _EncodedImage:
    """Stands where an image file's path would, so it is checked, cached and decoded like one.

    Pillow opens anything that has a ``read`` method.
    """

    database: _Database
    key: bytes

    def read(self) -> bytes:
        return self.database.image_bytes(self.key)

    def __str__(self) -> str:
        return f"record {self.key!r} of {self.database.path}"


@dataclass(frozen=True, eq=False)
class _RawImages:
    """The part of a ``uint8`` array ``(N, C, H, W)`` that ``Samples`` uses."""

    database: _Database
    keys: np.ndarray
    image_shape: tuple[int, int, int]
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        data = b"".join(map(self.database.image_bytes, self.keys[rows]))
        bgr = np.frombuffer(data, np.uint8).reshape(-1, *self.image_shape)
        return bgr[:, ::-1].copy()


def _raw_shape(datum: Message) -> tuple[int, int, int]:
    shape = (datum.channels, datum.height, datum.width)
    if datum.float_data:
        raise ValueError("float_data is not supported, only 8-bit images.")
    if shape[0] not in (1, 3) or not 0 < len(datum.data) == math.prod(shape):
        raise ValueError(
            f"expected a grey or colour image, got {len(datum.data)} bytes of shape {shape}."
        )
    return shape
