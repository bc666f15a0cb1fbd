"""Caffe's LMDB data sets, read on demand."""

import math
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from largemargin._extras import needs_extra
from largemargin._progress import progress
from largemargin.data._contents import Contents
from largemargin.data._images import LazyImages
from largemargin.data._parts import WHOLE
from largemargin.data._samples import Samples

# LMDB forbids opening a file twice in one process, as a net whose phases share a source would.
_OPEN: WeakValueDictionary[Path, Any] = WeakValueDictionary()


def read_lmdb(path: str | PathLike[str]) -> Samples:
    """Open a folder that Caffe's ``convert_imageset`` or one of its kind wrote.

    The labels are read now, and the pixels when they are asked for, as grey or RGB.

    Args:
        path: The folder that holds ``data.mdb``. Its records are all encoded images, or all raw
            8-bit images of one shape.
    """
    with needs_extra("caffe", "an LMDB folder"):
        import lmdb
        from google.protobuf.message import DecodeError

    records, labels = [], []
    try:
        database = _Database(Path(path).resolve())
        count = database.handle.stat()["entries"]
        with database.handle.begin() as transaction, progress("Reading labels", count) as bar:
            for key, value in transaction.cursor():
                try:
                    datum = _datum_class().FromString(value)
                    records.append(LmdbRecord(database, key, _raw_shape(datum)))
                except (DecodeError, ValueError) as error:
                    reason = "it is not a Datum" if isinstance(error, DecodeError) else error
                    raise ValueError(f"record {key!r}: {reason}") from None
                labels.append(datum.label)
                bar.update()
        shapes = {str(shape or "encoded") for shape in {record.shape for record in records}}
        if len(shapes) != 1:
            found = ", ".join(sorted(shapes)[:3]) or "no record"
            raise ValueError(f"expected images of one shape, got {found}.")
    except lmdb.Error as error:
        raise ValueError(f"{path}: it is damaged or is not an LMDB folder ({error}).") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    names = [record.key.decode(errors="replace") for record in records]
    images: Any = np.array(records, dtype=object)
    if shape := records[0].shape:
        images = LazyImages(images, shape)
    return Samples.from_arrays(images, np.array(labels), names)


def read_lmdb_folder(path: Path) -> Contents | None:
    return Contents({WHOLE: read_lmdb(path)}) if (path / "data.mdb").is_file() else None


class _Database:
    """An open LMDB that can be sent to a worker process."""

    def __init__(self, path: Path) -> None:
        import lmdb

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


@dataclass(frozen=True, slots=True)
class LmdbRecord:
    """Stands where an image file's path would. ``shape`` is None if the image is encoded."""

    database: _Database
    key: bytes
    shape: tuple[int, int, int] | None

    def load(self) -> bytes | np.ndarray:
        with self.database.handle.begin() as transaction:
            data = _datum_class().FromString(transaction.get(self.key)).data
        # Caffe stores blue first.
        return np.frombuffer(data, np.uint8).reshape(self.shape)[::-1] if self.shape else data

    def __str__(self) -> str:
        return f"record {self.key!r} of {self.database.path}"


@cache
def _datum_class() -> Any:
    from google.protobuf import descriptor_pool, message_factory
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    kinds = {
        **dict.fromkeys(("channels", "height", "width"), Field.TYPE_INT32),
        "data": Field.TYPE_BYTES,
        "label": Field.TYPE_INT32,
        "float_data": Field.TYPE_FLOAT,
        "encoded": Field.TYPE_BOOL,
    }
    file = FileDescriptorProto(name="Datum.proto", syntax="proto2")
    fields = file.message_type.add(name="Datum").field
    for number, (name, kind) in enumerate(kinds.items(), start=1):
        label = Field.LABEL_REPEATED if name == "float_data" else Field.LABEL_OPTIONAL
        fields.add(name=name, number=number, type=kind, label=label)
    pool = descriptor_pool.DescriptorPool()  # Our own, so that pycaffe can be imported beside us.
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


def _raw_shape(datum: Any) -> tuple[int, int, int] | None:
    shape = (datum.channels, datum.height, datum.width)
    if datum.encoded:
        return None
    if datum.float_data:
        raise ValueError("float_data is not supported, only 8-bit images.")
    if shape[0] not in (1, 3) or not 0 < len(datum.data) == math.prod(shape):
        raise ValueError(
            f"expected a grey or colour image, got {len(datum.data)} bytes of shape {shape}."
        )
    return shape
