"""Read a folder that has a subfolder of images for each class."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from largemargin.data._images import is_image_name
from largemargin.data._samples import Samples, some_of

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}

_log = logging.getLogger(__name__)


def read_folder(root: Path) -> tuple[Samples, Samples | None]:
    """Return the images below ``root``, or its ``train/`` and ``test/`` parts if it has them."""
    subfolders = {entry.name.lower(): Path(entry) for entry in _entries(root) if entry.is_dir()}
    train = next((subfolders[name] for name in TRAIN_NAMES if name in subfolders), None)
    tests = [subfolders[name] for name in TEST_NAMES if name in subfolders]
    # Among vehicles, train/ is a class like any other: it has no classes inside.
    if train is None or not (tests or _has_subfolders(train)):
        return _read_classes(root, root), None
    test = next(filter(_has_subfolders, tests), tests[0] if tests else None)
    unused = [folder.name for folder in subfolders.values() if folder not in (train, test)]
    if unused:
        _log.warning("Not using these folders beside %s: %s.", train, some_of(unused))
    return _read_classes(train, root), _read_classes(test, root) if test else None


def _read_classes(folder: Path, root: Path) -> Samples:
    paths, labels, skipped = [], [], []
    for path, label in _walk(folder, folder, "", frozenset()):
        if is_image_name(path):
            paths.append(path)
            labels.append(label)
        else:
            skipped.append(path)
    if not paths:
        found = f" It holds {some_of([Path(path).name for path in skipped])}." if skipped else ""
        raise ValueError(f"{folder} holds no images, IDX files or CIFAR batches.{found}")
    if skipped:
        _log.warning("Skipping files that are not of a known image type: %s.", some_of(skipped))
    prefix = len(str(root / "_")) - 1
    names = [path[prefix:].replace(os.sep, "/") for path in paths]
    return Samples.from_arrays(np.array(paths, dtype=object), labels, names)


def _walk(
    folder: Path, top: Path, label: str, ancestors: frozenset[Path]
) -> Iterator[tuple[str, str]]:
    """Yield each file with its class: the first folder on its path that itself holds images."""
    real = folder.resolve()
    if real in ancestors:  # A link back to a folder above.
        return
    entries = _entries(folder)
    files = [entry.name for entry in entries if not entry.is_dir()]
    if "run.json" in files and folder != top:  # A run's pictures are not a class.
        return
    if not label and folder != top and any(map(is_image_name, files)):
        label = folder.relative_to(top).as_posix()
    prefix = str(folder / "_")[:-1]
    yield from ((prefix + name, label) for name in files)
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, top, label, ancestors | {real})


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = (e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER)
        return sorted(kept, key=lambda entry: entry.name)


def _has_subfolders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in _entries(folder))
