"""A gallery's rows, in files that never change: an edit writes new ones and lists those."""

import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from largemargin._files import PARTIAL, replacing, sweep

# Bounds what an edit rewrites, and what a search maps at once.
MOST_ROWS = 2**16
NAME = re.compile("[0-9a-f]{32}")
_FILE = re.compile(rf"{NAME.pattern}\.(vectors|rows)\.npy")


@dataclass(frozen=True)
class Segment:
    """Two ``.npy`` files of one length: unit vectors, and each one's label.

    Samples also have a name and a digest. Class means also have the class's size, and the mean
    cosine between its samples.
    """

    folder: Path
    name: str
    length: int

    @classmethod
    def write(cls, folder: Path, vectors: np.ndarray, rows: np.ndarray) -> Self:
        segment = cls(folder, uuid.uuid4().hex, len(rows))
        for part, array in (("vectors", vectors), ("rows", rows)):
            with replacing(segment._file(part)) as partial:
                np.save(partial, array)
        return segment

    def vectors(self) -> np.ndarray:
        return self._map("vectors")

    def rows(self) -> np.ndarray:
        return self._map("rows")

    def _file(self, part: str) -> Path:
        return self.folder / f"{self.name}.{part}.npy"

    def _map(self, part: str) -> np.ndarray:
        try:
            # Copy-on-write, because torch would copy a read-only array.
            array = np.load(self._file(part), mmap_mode="c", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{self._file(part)} is damaged: {error}") from error
        if len(array) != self.length:
            raise ValueError(f"{self._file(part)} has {len(array)} rows, not {self.length}")
        return array


def table(**columns: np.ndarray) -> np.ndarray:
    """Return arrays of one shape as the named fields of one."""
    shape = next(iter(columns.values())).shape
    rows = np.empty(shape, [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        rows[name] = column
    return rows


def encoded(texts: Iterable[object]) -> np.ndarray:
    return np.array([str(text).encode(errors="surrogateescape") for text in texts], dtype=bytes)


def decoded(texts: np.ndarray) -> np.ndarray:
    strings = [text.decode(errors="surrogateescape") for text in texts.ravel().tolist()]
    return np.array(strings, dtype=object).reshape(texts.shape)


def places_in(known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return where each value lies in a sorted array that is not empty, or -1."""
    places = known.searchsorted(values).clip(max=len(known) - 1)
    return np.where(known[places] == values, places, -1)


def appended(
    segments: Sequence[Segment], folder: Path, vectors: np.ndarray, rows: np.ndarray
) -> list[Segment]:
    """Return the segments with up to `MOST_ROWS` more rows.

    Short ones at the end are merged in, so that enrolling one photo at a time leaves few files.
    """
    kept = list(segments)
    while kept and kept[-1].length <= min(2 * len(rows), MOST_ROWS - len(rows)):
        last = kept.pop()
        vectors = np.concatenate([last.vectors(), vectors])
        rows = np.concatenate([last.rows(), rows])
    return [*kept, Segment.write(folder, vectors, rows)]


def without(segments: Sequence[Segment], masks: Sequence[np.ndarray]) -> list[Segment]:
    """Return the segments less the rows where their masks are true."""
    return [
        Segment.write(old.folder, old.vectors()[~mask], old.rows()[~mask]) if mask.any() else old
        for old, mask in zip(segments, masks, strict=True)
        if not mask.all()
    ]


def delete_unlisted(folder: Path, segments: Sequence[Segment]) -> None:
    """Delete the files that an edit has replaced, or that a killed one left."""
    listed = {segment.name for segment in segments}
    for file in list(folder.iterdir()):
        name = file.name.removeprefix(PARTIAL)[:32]
        if NAME.fullmatch(name) and file.name.startswith(PARTIAL):
            sweep(folder / name)
        elif _FILE.fullmatch(file.name) and name not in listed:
            with suppress(OSError):  # Windows keeps what a search has open.
                file.unlink()
