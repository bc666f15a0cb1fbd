"""Read data sets that are stored as arrays: IDX, CIFAR, ``.npz`` and scikit-learn's digits."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from largemargin.data._samples import Samples, some_of

_IDX_NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?")
_CIFAR_SHAPE = (3, 32, 32)
_INPUT_KEYS = ("features", "embeddings", "images", "x")
_LABEL_KEYS = ("labels", "y")


def read_digits() -> tuple[Samples, None]:
    """Return the 1,797 8 x 8 digits that ship with scikit-learn."""
    from sklearn.datasets import load_digits  # Slow to import, and only needed here.

    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return Samples.from_arrays(pixels, digits.target), None


def read_idx(folder: Path) -> tuple[Samples, Samples | None] | None:
    """Return the parts of an MNIST-style folder, or None if it has no IDX files."""
    files, prefixes = {}, set()
    for file in sorted(folder.iterdir()):
        match = _IDX_NAME.fullmatch(file.name.lower())
        if match and file.is_file() and not file.name.startswith("."):
            prefixes.add(match[1])
            files["train" if match[2] == "train" else "test", match[3]] = file
    if len(prefixes) > 1:
        raise ValueError(
            f"{folder} holds several IDX data sets ({some_of(sorted(prefixes))}). "
            "Give each a folder of its own."
        )
    parts = []
    for part in sorted({part for part, _ in files}, reverse=True):
        for content in ("images", "labels"):
            if (part, content) not in files:
                raise ValueError(f"{folder} lacks the IDX file of its {part} {content}")
        images = _read_idx_file(files[part, "images"], dimensions=3)
        labels = _read_idx_file(files[part, "labels"], dimensions=1)
        parts.append(Samples.from_arrays(images[:, None], labels))
    return _first_two(parts) if parts else None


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


def read_cifar(folder: Path) -> tuple[Samples, Samples | None] | None:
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
        groups = [files for pattern in (train, test) if (files := sorted(folder.glob(pattern)))]
        if groups:
            return _first_two([_read_batches(g, label_bytes, folder / names_file) for g in groups])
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


def read_npz(file: Path) -> tuple[Samples, Samples | None]:
    """Return the ``features`` and ``labels`` of an archive, or its train and test arrays."""
    if not zipfile.is_zipfile(file):
        raise ValueError(f"{file} is damaged or not an .npz archive")
    try:
        with np.load(file, allow_pickle=False) as archive:
            keys = {key.lower(): key for key in archive}

            def find(names: tuple[str, ...], part: str) -> np.ndarray | None:
                spellings = (s.strip("_") for n in names for s in (f"{part}_{n}", f"{n}_{part}"))
                return next((archive[keys[s]] for s in spellings if s in keys), None)

            parts = []
            for choices in (("train", ""), ("test", "val")):
                for part in choices:
                    if (inputs := find(_INPUT_KEYS, part)) is not None:
                        labels = _as_labels(find(_LABEL_KEYS, part))
                        parts.append(Samples.from_arrays(_as_inputs(inputs), labels))
                        break
        if not parts:
            raise ValueError(f"expected arrays named features and labels, got {list(keys)}")
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        hint = " (save labels with astype(str))" if "allow_pickle" in str(error) else ""
        raise ValueError(f"{file}: {error}{hint}") from error
    return _first_two(parts)


def _as_inputs(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2 and array.dtype.kind in "fiub" and array.shape[1]:
        features = array.astype(np.float32, copy=False)
        finite = np.isfinite(features).all(axis=1)
        if not finite.all():
            raise ValueError(f"row {finite.argmin()} of the features is not finite")
        return features
    if array.dtype == np.uint8 and array.ndim == 3:
        return array[:, None]
    if array.dtype == np.uint8 and array.ndim == 4:
        if array.shape[1] in (1, 3):
            return array
        if array.shape[3] in (1, 3):
            return array.transpose(0, 3, 1, 2)
    raise ValueError(
        f"expected features (N, D) or uint8 grey or RGB images, got {array.dtype} {array.shape}"
    )


def _as_labels(array: np.ndarray | None) -> np.ndarray | None:
    if array is None:
        return None
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"labels must have shape (N,), got {array.shape}")
    if array.dtype.kind == "f":
        if not (np.isfinite(array) & (array == array.round())).all():
            raise ValueError("labels must be whole numbers or names, not fractions or NaN")
        return array.astype(np.int64)
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _first_two(parts: list[Samples]) -> tuple[Samples, Samples | None]:
    return parts[0], parts[1] if len(parts) > 1 else None
