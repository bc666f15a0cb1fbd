"""Read data sets that are stored as arrays: IDX, CIFAR and scikit-learn's digits."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from largemargin.data._contents import Contents
from largemargin.data._parts import TEST, TRAIN, WHOLE, part_of
from largemargin.data._samples import Samples
from largemargin.data._text import some_of

_IDX_NAME = re.compile(r"(.*?)([a-z]+|t10k)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?")
_CIFAR_SHAPE = (3, 32, 32)


def read_digits() -> Contents:
    """Return the 1,797 8 x 8 digits that ship with scikit-learn."""
    from sklearn.datasets import load_digits  # Slow to import, and only needed here.

    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return Contents({WHOLE: Samples.from_arrays(pixels, digits.target)})


def read_idx(folder: Path) -> Contents | None:
    """Return the parts of an MNIST-style folder, or None if it has no IDX files."""
    files, prefixes = {}, set()
    for file in sorted(folder.glob("*[uU][bB][yY][tT][eE]*")):
        match = _IDX_NAME.fullmatch(file.name.lower())
        part = match and (TEST if match[2] == "t10k" else part_of(match[2]))
        if match and part and file.is_file() and not file.name.startswith("."):
            prefixes.add(match[1])
            files[part, match[3]] = file
    if len(prefixes) > 1:
        raise ValueError(
            f"{folder} holds several IDX data sets ({some_of(sorted(prefixes))}). "
            "Give each a folder of its own."
        )
    parts = {}
    for part in sorted({part for part, _ in files}, reverse=True):
        for content in ("images", "labels"):
            if (part, content) not in files:
                raise ValueError(f"{folder} lacks the IDX file of its {part} {content}")
        images = _read_idx_file(files[part, "images"], dimensions=3)
        labels = _read_idx_file(files[part, "labels"], dimensions=1)
        parts[part] = Samples.from_arrays(images[:, None], labels)
    return Contents(parts) if parts else None


def _read_idx_file(file: Path, dimensions: int) -> np.ndarray:
    content = file.read_bytes()
    try:
        if file.suffix.lower() == ".gz":
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise ValueError(f"{file} is damaged: {error}") from error
    if magic != 0x800 + dimensions:
        raise ValueError(f"{file} is not an IDX file of bytes with {dimensions} dimension(s)")
    values = np.frombuffer(content, np.uint8, offset=4 * (1 + dimensions))
    if values.size != math.prod(shape):
        raise ValueError(f"{file} should hold {math.prod(shape)} values, but has {values.size}")
    return values.reshape(shape)


def read_cifar(folder: Path) -> Contents | None:
    """Return the parts of CIFAR-10 or CIFAR-100 (fine labels), or None for another folder."""
    if (folder / "data_batch_1").is_file() or all(
        (folder / n).is_file() for n in ("train", "meta")
    ):
        raise ValueError(
            f"{folder} is CIFAR's Python version, whose pickles can run code. "
            "Download the binary version."
        )
    layouts = (
        ("data_batch_*.bin", "test_batch.bin", "batches.meta.txt", 1),
        ("train.bin", "test.bin", "fine_label_names.txt", 2),
    )
    for train, test, names_file, label_bytes in layouts:
        parts = {
            part: _read_batches(files, label_bytes, folder / names_file)
            for part, pattern in ((TRAIN, train), (TEST, test))
            if (files := sorted(folder.glob(pattern)))
        }
        if parts:
            return Contents(parts)
    return None


def _read_batches(files: list[Path], label_bytes: int, names_file: Path) -> Samples:
    size = label_bytes + math.prod(_CIFAR_SHAPE)
    for file in files:
        if file.stat().st_size % size:
            raise ValueError(f"{file} is cut short or not CIFAR's: its records have {size} bytes")
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, size)
    labels = records[:, label_bytes - 1]
    if names_file.is_file():
        names = np.array(names_file.read_text(encoding="utf-8-sig").split())
        if labels.max(initial=0) >= len(names):
            raise ValueError(f"{names_file} has no name for label {labels.max()}")
        labels = names[labels]
    return Samples.from_arrays(records[:, label_bytes:].reshape(-1, *_CIFAR_SHAPE), labels)
