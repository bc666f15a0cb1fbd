"""The one pass over a data set that checks every sample, digests it, and keeps its pixels."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from largemargin._progress import progress
from largemargin.data._depth import Span
from largemargin.data._images import ImageFormat, decode, load_stored
from largemargin.data._text import some_of

_CACHE_BYTES = 512 * 2**20
_ROWS_A_TASK = 64
_TASKS_QUEUED = 256


@dataclass(frozen=True, eq=False)
class Survey:
    """What the pass found.

    Attributes:
        image_format: The format that it decoded to; None for feature vectors.
        digests: ``uint64`` ``(N, 2)``: of each sample as it is stored, and as a model gets it. The
            first holds on any machine, and the second finds a copy that was saved another way.
        spans: The range of the values of each image that has more than 8 bits.
        pixels: The decoded images, if they were kept.
        rows: Where each sample lies in ``pixels``, which selections share.
    """

    image_format: ImageFormat | None
    digests: np.ndarray
    spans: list[Span]
    pixels: np.ndarray | None
    rows: np.ndarray

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, digests=self.digests[rows], rows=self.rows[rows])

    def made_in(self, other: ImageFormat | None) -> bool:
        own = self.image_format
        if own is None or other is None:
            return own is other
        same_levels = not self.spans or own.levels == other.levels
        return own == other and own.plain == other.plain and same_levels


def survey(inputs: np.ndarray, image_format: ImageFormat | None, *, clip: bool = False) -> Survey:
    """Read every sample once. The error names all that cannot be read."""
    rows = np.arange(len(inputs))
    if image_format is None or inputs.shape[1:] == image_format.shape:
        return Survey(image_format, stored_digests(inputs)[:, None].repeat(2, 1), [], None, rows)
    shape = (len(inputs), *image_format.shape)
    cache = np.empty(shape, np.uint8) if np.prod(shape) <= _CACHE_BYTES else None
    spans: list[Span] = []
    problems: dict[int, str] = {}

    def check(row: int) -> bytes:
        try:
            stored, pixels, span = decode(inputs[row], image_format, clip=clip)
        except ValueError as error:
            problems[row] = str(error)
            return b""
        if cache is not None:
            cache[row] = pixels
        if span:
            spans.append(span)
        return _digest(stored) + _digest(pixels)

    digests = b"".join(_each(check, len(inputs), "Checking images", torch.get_num_threads()))
    if problems:
        found = list(dict.fromkeys(problems[row] for row in sorted(problems)))
        raise ValueError(some_of(found, most=10, separator="; "))
    return Survey(image_format, np.frombuffer(digests, "<u8").reshape(-1, 2), spans, cache, rows)


def stored_digests(inputs: np.ndarray) -> np.ndarray:
    """Return a ``uint64`` digest of each of `Samples.inputs` as it is stored, without decoding."""
    digests = _each(lambda row: _digest(load_stored(inputs[row])), len(inputs), "Reading", 1)
    return np.frombuffer(b"".join(digests), "<u8")


def _digest(content: bytes | np.ndarray) -> bytes:
    return hashlib.sha256(content if isinstance(content, bytes) else content.tobytes()).digest()[:8]


def _each[Result](
    work: Callable[[int], Result], count: int, what: str, threads: int
) -> Iterator[Result]:
    def task(start: int) -> list[Result]:
        return [work(row) for row in range(start, min(start + _ROWS_A_TASK, count))]

    starts = range(0, count, _ROWS_A_TASK)
    with progress(what, count) as bar, ThreadPoolExecutor(threads) as pool:
        run = pool.map if threads > 1 else map
        for first in range(0, len(starts), _TASKS_QUEUED):
            for results in run(task, starts[first : first + _TASKS_QUEUED]):  # type: ignore[operator]
                bar.update(len(results))
                yield from results
