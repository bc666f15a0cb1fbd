"""Read a folder of images, whose subfolders name their classes and parts."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from largemargin._progress import progress
from largemargin.data._contents import Contents, by_part
from largemargin.data._images import is_image_name
from largemargin.data._layout import Folder, interpret
from largemargin.data._lists import read_entries, with_clean_labels
from largemargin.data._parts import OTHER, TRAIN, WHOLE, is_part, part_of
from largemargin.data._paths import FileFinder, PathIndex
from largemargin.data._samples import Samples
from largemargin.data._text import words_of

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
_LABEL_WORDS = {"label", "labels", "annotation", "annotations", "metadata"}


def read_folder(root: Path) -> Contents | None:
    """Return the images below ``root``, or None if it has none."""
    if not root.is_dir():
        return None
    images: dict[Folder, list[str]] = {}
    others: list[str] = []
    folders = []
    for folder, files in walk(root):
        folders.append(folder)
        if found := list(filter(is_image_name, files)):
            images[folder] = found
        if len(found) < len(files):
            others += ("/".join((*folder, file)) for file in files if not is_image_name(file))
    if not images:
        return None
    meanings = interpret(images, root.resolve().name)
    names = [
        f"{'/'.join(folder)}/{file}".lstrip("/") for folder in images for file in images[folder]
    ]
    parts, labels = ([meanings[f][i] for f in images for _ in images[f]] for i in (0, 1))
    skipped = {"files that are not of a known image type": others}
    _annotate(root, names, labels, parts, skipped)
    used = {folder[:depth] for folder in images for depth in range(len(folder) + 1)}
    empty = [folder for folder in folders if folder not in used and folder[:-1] in used]
    skipped["folders without images"] = list(map("/".join, empty))
    return Contents(by_part(files_below(root, names, labels), parts), skipped)


def walk(root: Path) -> Iterator[tuple[Folder, list[str]]]:
    """Yield each folder at or below ``root`` with its files' names, in order."""
    waiting: list[tuple[Folder, frozenset[tuple[int, int]]]] = [((), frozenset())]
    with progress("Listing files", None, "file") as bar:
        while waiting:
            folder, ancestors = waiting.pop()
            path = root.joinpath(*folder)
            status = path.stat()
            if (identity := (status.st_dev, status.st_ino)) in ancestors and status.st_ino:
                continue  # A link back to a folder above.
            files: list[str] = []
            subfolders: list[str] = []
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER:
                        (subfolders if entry.is_dir() else files).append(entry.name)
            if folder and "run.json" in files:  # A run's pictures are not a class.
                continue
            yield folder, sorted(files)
            bar.update(len(files))
            above = ancestors | {identity}
            waiting += (((*folder, name), above) for name in sorted(subfolders, reverse=True))


def files_below(root: Path, names: list[str], labels: list[str]) -> Samples:
    prefix = str(root / "_")[:-1]
    paths = np.array([prefix + name.replace("/", os.sep) for name in names], dtype=object)
    return Samples.from_arrays(paths, labels, names)


def _annotate(
    root: Path, names: list[str], labels: list[str], parts: list[str], skipped: dict[str, list[str]]
) -> None:
    """Label the parts that have no class folders from tables such as val_annotations.txt."""
    labelled = {part for part, label in zip(parts, labels, strict=True) if label}
    bare = [row for row, part in enumerate(parts) if part not in labelled and part != OTHER]
    (others,) = skipped.values()
    tables = [name for name in others if _may_hold_labels(Path(name))] if bare else []
    finder = FileFinder()
    # The training part first, since its classes tell which column of another table has labels.
    for table in sorted(tables, key=lambda table: _part_of_table(table) != TRAIN):
        classes, own = set(labels) - {""}, _part_of_table(table)
        try:
            entries = with_clean_labels(read_entries(root / table, finder, classes))
        except ValueError as error:
            skipped.setdefault("tables that give no labels", []).append(f"{table} ({error})")
            continue
        others.remove(table)
        rows = [row for row in bare if own is None or parts[row] in (WHOLE, own)]
        index = PathIndex(names[row] for row in rows)
        for entry in entries:
            if len(found := index.matches(entry.name)) == 1:
                row = rows[found[0]]
                labels[row] = entry.label or labels[row]
                if parts[row] == WHOLE:
                    parts[row] = entry.part if entry.part != WHOLE else own or WHOLE
    if tables and set(parts) != {WHOLE}:
        parts[:] = [OTHER if part == WHOLE else part for part in parts]


def _part_of_table(name: str) -> str | None:
    return next(filter(None, map(part_of, (Path(name).stem, *Path(name).parent.parts))), None)


def _may_hold_labels(file: Path) -> bool:
    """Go by its name: predictions and sample submissions look just like labels."""
    words = words_of(file.stem)
    rest = "_".join(word for word in words if word not in _LABEL_WORDS)
    return file.suffix.lower() in _TABLE_SUFFIXES and bool(words) and (not rest or is_part(rest))
