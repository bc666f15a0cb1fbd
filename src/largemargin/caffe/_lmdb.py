"""Caffe's LMDB data sets, read on demand."""

import hashlib
import io
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import lmdb
import numpy as np

from largemargin.caffe._files import naming, parse_binary
from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import DatumMessage
from largemargin.training import ImageFormat, Samples, read_image
from largemargin.training._data.images import typical_format

# LMDB forbids opening a file twice in one process, as a net whose phases share a source would.
_OPEN: WeakValueDictionary[Path, Any] = WeakValueDictionary()


def read_lmdb(path: str | PathLike[str], channels: int | None = None) -> Samples:
    """Open a folder that Caffe's ``convert_imageset`` or one of its kind wrote.

    Every record is checked now, and its pixels are read when asked for, as grey or RGB.

    Args:
        path: The folder that holds ``data.mdb``.
        channels: 1 or 3, to decode encoded records as grey or colour whatever they are.
    """
    keys, labels, shapes = [], [], set()
    with naming(path):
        try:
            database = _open(Path(path).resolve())
            with database.begin() as records:
                for key, value in records.cursor():
                    with naming(f"record {key!r}"):
                        datum = parse_binary(value, DatumMessage, "Datum")
                        shapes.add(_shape(datum, channels))
                    keys.append(key)
                    labels.append(datum.label)
        except lmdb.Error as error:
            raise ValueError(f"it is damaged or is not an LMDB folder ({error}).") from None
        if len(shapes) != 1:
            raise ValueError(
                f"expected images of one shape, got {sorted(shapes)[:3] or 'no record'}."
            )
    images: Any = _Images(Path(path).resolve(), keys, shapes.pop())
    names = [key.decode(errors="replace") for key in keys]
    return _LmdbSamples.from_arrays(images, np.array(labels), names)


class _LmdbSamples(Samples):
    def select(self, rows: np.ndarray) -> Samples:
        """Choose among the keys, and leave the pixels on disk."""
        images: Any = self.inputs
        chosen: Any = _Images(images.path, list(images.keys[rows]), images.shape[1:])
        return _LmdbSamples(chosen, self.labels[rows], self.class_names, self.names[rows])

    def fingerprint(self) -> str:
        """Digest the keys in place of the pixels, which need not fit in memory."""
        entries = zip(self.names, self.label_names, strict=True)
        return hashlib.sha256(repr(list(entries)).encode()).hexdigest()[:32]


class _Images:
    """The part of a ``uint8`` array ``(N, C, H, W)`` that ``Samples`` uses."""

    ndim = 4

    def __init__(self, path: Path, keys: list[bytes], shape: tuple[int, int, int]) -> None:
        self.path, self.keys, self.shape = path, np.array(keys, dtype=object), (len(keys), *shape)
        self.database = _open(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Images, (self.path, list(self.keys), self.shape[1:])

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        with self.database.begin() as records:
            return np.stack([self._pixels(key, records.get(key)) for key in self.keys[rows]])

    def _pixels(self, key: bytes, record: bytes) -> np.ndarray:
        datum = DatumMessage.FromString(record)
        if datum.encoded:
            with naming(f"{self.path}: record {key!r}"):
                return read_image(_Encoded(datum.data), ImageFormat(*self.shape[1:]))
        return np.frombuffer(datum.data, np.uint8).reshape(self.shape[1:])[::-1]  # From BGR.


class _EncodedImage(io.BytesIO):
    def __str__(self) -> str:
        return "its encoded image"


_Encoded: Any = _EncodedImage  # Pillow opens a stream as it does a path.


def _open(path: Path) -> Any:
    if (database := _OPEN.get(path)) is None:
        # Without locks, read-only folders work, and forked readers can share the handle.
        database = _OPEN[path] = lmdb.open(str(path), readonly=True, lock=False, readahead=False)
    # Reading a mapped page past the file's end would kill the process.
    needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
    if (size := (path / "data.mdb").stat().st_size) < needed:
        raise ValueError(f"data.mdb is truncated: it has {size} of {needed} bytes.")
    return database


def _shape(datum: Message, channels: int | None) -> tuple[int, int, int]:
    if datum.encoded:
        found = typical_format([_Encoded(datum.data)])
        return channels or found.channels, found.height, found.width
    shape = (datum.channels, datum.height, datum.width)
    if datum.float_data:
        raise ValueError("float_data is not supported, only 8-bit images.")
    if shape[0] not in (1, 3) or not 0 < len(datum.data) == shape[0] * shape[1] * shape[2]:
        raise ValueError(
            f"expected a grey or colour image, got {len(datum.data)} bytes of shape {shape}."
        )
    if channels not in (None, shape[0]):
        raise ValueError("force_color and force_gray apply only to encoded images.")
    return shape
