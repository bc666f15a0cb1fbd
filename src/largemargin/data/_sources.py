"""Open a data set of any kind."""

import logging
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from largemargin.data._arrays import read_cifar, read_digits, read_idx
from largemargin.data._contents import Contents, Source
from largemargin.data._folders import read_folder, walk
from largemargin.data._images import is_image_name
from largemargin.data._lists import read_list
from largemargin.data._lmdb import read_lmdb_folder
from largemargin.data._npz import read_npz
from largemargin.data._parts import WHOLE, part_of
from largemargin.data._samples import Samples, joined
from largemargin.data._text import some_of

DIGITS = "digits"

_log = logging.getLogger(__name__)


def open_data(data: str | Path, *, quiet: bool = False) -> Contents:
    """Return what a data set holds, and log what in it is skipped."""
    path = Path(data)
    if data == DIGITS:
        if path.exists():
            _log.warning("Using scikit-learn's digits. For the folder, write ./digits.")
        return read_digits()
    if not path.exists():
        raise FileNotFoundError(f"no such file or folder: {data}")
    contents = _read(path)
    if contents is None and path.is_dir():
        files = list(islice((file for _, files in walk(path) for file in files), 1000))
        found = f" It holds {some_of(files)}." if files else ""
        raise ValueError(f"{data} holds no images, IDX files or CIFAR batches.{found}")
    if contents is None:
        raise ValueError(
            f"cannot read {data}. Give a folder (of class folders, IDX files, CIFAR batches or "
            "an LMDB), a list or CSV file, or an .npz."
        )
    for reason, names in contents.skipped.items():
        if names and not quiet:
            _log.warning("Skipping %s: %s.", reason, some_of(names))
    if not (parts := {part: samples for part, samples in contents.parts.items() if len(samples)}):
        raise ValueError(f"{data} holds no samples")
    return replace(contents, parts=parts)


def locate(data: str | Path) -> str:
    """Return how a run's record names a data set."""
    return DIGITS if data == DIGITS else str(Path(data).resolve())


def _read(path: Path) -> Contents | None:
    return next((found for source in _SOURCES if (found := source(path))), None)


def _read_image_file(file: Path) -> Contents | None:
    if not (is_image_name(file.name) and file.is_file()):
        return None
    paths = np.array([str(file)], dtype=object)
    return Contents({WHOLE: Samples.from_arrays(paths, names=paths)})


def _read_nested(folder: Path) -> Contents | None:
    """Read a folder around another data set, or around one for each part, such as train.npz."""
    entries = [
        entry
        for entry in sorted(folder.glob("[!.]*"))
        if entry.suffix.lower() == ".npz"
        or (entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()))
        if not (entry / "run.json").exists()
    ]
    if len(entries) == 1:
        return _read(entries[0])
    parts = defaultdict(list)
    for entry in entries:
        if (part := part_of(entry.stem)) and (found := _read(entry)):
            parts[part].append(found.everything())
    return Contents({part: joined(samples) for part, samples in parts.items()}) if parts else None


_SOURCES: tuple[Source, ...] = (
    *(read_lmdb_folder, read_idx, read_cifar, read_folder, _read_nested),
    *(read_npz, _read_image_file, read_list),
)
