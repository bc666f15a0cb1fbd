"""Read a list or CSV file of image paths and labels."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from largemargin._progress import progress
from largemargin.data._classes import refuse_near_twins
from largemargin.data._columns import find_columns, regroup_words
from largemargin.data._contents import Contents, by_part
from largemargin.data._images import is_image_name
from largemargin.data._layout import find_parts
from largemargin.data._parts import TEST, TRAIN, VALIDATION, WHOLE, is_container, part_of
from largemargin.data._paths import FileFinder
from largemargin.data._samples import Samples
from largemargin.data._tables import is_missing, read_table, whole_number
from largemargin.data._text import composed, some_of

_NOT_LISTS = (".zip", ".tar", ".gz", ".tgz", ".npy", ".bin", ".xlsx", ".xls", ".parquet", "ubyte")
_PLACEHOLDERS = ("-", "--", "?", "\u2013", "\u2014")


class Entry(NamedTuple):
    """A row of a list."""

    line: int
    name: str
    label: str
    part: str


def read_list(file: Path) -> Contents | None:
    """Return the images that a file lists, by their parts."""
    if not file.is_file() or file.name.lower().endswith(_NOT_LISTS):
        return None
    finder = FileFinder()
    try:
        listed = with_clean_labels(read_entries(file, finder))
        # A list called train.csv is one part, from whichever folders it draws.
        entries = listed if part_of(file.stem) else _divided_by_folder(listed)
        paths = locate_entries(entries, file, finder)
        kept: dict[str, tuple[str, Entry]] = {}
        repeated, here = [], str(Path.cwd())
        for path, entry in zip(paths, entries, strict=True):
            place = os.path.normpath(os.path.join(here, path))  # noqa: PTH118  Many times faster.
            earlier = kept.get(place, (path, entry))[1]
            if earlier.label != entry.label and earlier.label and entry.label:
                raise ValueError(
                    f"lines {earlier.line} and {entry.line} disagree about {entry.name}"
                )
            if earlier is not entry:
                repeated.append(entry.name)
            if earlier is entry or (entry.part == TRAIN != earlier.part):
                kept[place] = path, entry
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
    paths = [path for path, _ in kept.values()]
    _, names, labels, parts = zip(*(entry for _, entry in kept.values()), strict=True)
    skipped = {"images that are listed again (in training, if any line says so)": repeated}
    table = Samples.from_arrays(np.array(paths, dtype=object), labels, names)
    return Contents(by_part(table, parts), skipped, table, implied=entries is not listed)


def read_entries(file: Path, finder: FileFinder, classes: Collection[str] = ()) -> list[Entry]:
    """Return the rows of a list. ``classes`` are known to be classes, which helps to find them."""
    table = read_table(file, lambda cells: any(map(is_image_name, cells)))
    if not table.rows:
        raise ValueError("no line names an image. Expected lines such as 'cats/1.jpg,cat'.")
    starts = _starts(file)
    table = regroup_words(table, lambda name: any(finder.find(s, _slashed(name)) for s in starts))
    path, label, split, parts = find_columns(table, classes)
    labels = {row.cell(label) for row in table.rows} - {""}
    # Above the first image stand titles and the header, unless a label shows a line to be data.
    rows = [row for row in table.above if row.cell(label) in labels and "." in row.cell(path)]
    entries = []
    for row in rows + table.rows:
        name = _slashed(row.cell(path))
        if not is_image_name(name):
            raise ValueError(f"line {row.line}: expected an image's path, got {name!r}")
        if split is not None and row.cell(split) not in parts:
            raise ValueError(
                f"line {row.line}: the split must be train, val or test, got {row.cell(split)!r}"
            )
        part = WHOLE if split is None else parts[row.cell(split)]
        entries.append(Entry(row.line, name, composed(row.cell(label)), part))
    return entries


def _divided_by_folder(entries: list[Entry]) -> list[Entry]:
    """Obey the paths, if every one of them leads through a folder such as train/ or test/."""
    if any(entry.part != WHOLE or not entry.label for entry in entries):
        return entries
    folders = [tuple(entry.name.split("/")[:-1]) for entry in entries]
    places = find_parts(set(folders))
    parts = {place.part for place in places.values()}
    if len(places) < len(set(folders)) or TRAIN not in parts or len(parts) < 2:
        return entries
    pairs = list(zip(entries, folders, strict=True))
    if all(entry.label == folder[places[folder].depth] for entry, folder in pairs):
        return entries  # The classes themselves are called train and test.
    return [entry._replace(part=places[folder].part) for entry, folder in pairs]


def with_clean_labels(entries: list[Entry]) -> list[Entry]:
    """Refuse labels that are missing or spelled in two ways."""
    labels = {entry.label for entry in entries}
    missing = set(filter(is_missing, labels))
    if all(len(label) > 1 or label.isdecimal() for label in labels - {"", *_PLACEHOLDERS}):
        missing |= labels.intersection(_PLACEHOLDERS)  # Among single signs, they are classes too.
    # A class can be called None or NA, and then its folder is too.
    suspects = (entry for entry in entries if entry.label in missing)
    missing -= {e.label for e in suspects if e.label.lower() in e.name.lower().split("/")[:-1]}
    missing |= labels & {""}
    labelled = {entry.part for entry in entries if entry.label not in missing}
    for entry in entries:
        # A test part may have no labels at all.
        optional = entry.part in (TEST, VALIDATION) and entry.part not in labelled
        if labelled and entry.label in missing and not optional:
            found = f", only {entry.label!r}. If that is a class, rename it." if entry.label else ""
            raise ValueError(f"line {entry.line}: {entry.name} has no label{found}")
    labels -= missing
    refuse_near_twins(labels)
    return with_whole_numbers([e._replace(label="") if e.label in missing else e for e in entries])


def with_whole_numbers(entries: list[Entry]) -> list[Entry]:
    """Spell the labels as integers, if they were saved from a column of floats."""
    numbers = {label: whole_number(label) for label in {entry.label for entry in entries} - {""}}
    floats = {label for label in numbers if not label.lstrip("+-").isdecimal()}
    if None in numbers.values():
        return entries
    return [e._replace(label=str(numbers[e.label])) if e.label in floats else e for e in entries]


def _starts(file: Path) -> list[Path]:
    """Return the folders that a list's paths may start from, the likeliest first."""
    folder = file.parent
    with os.scandir(folder) as entries:
        beside = sorted(e.name for e in entries if is_container(e.name) and e.is_dir())
    return [folder, Path(), *(folder / name for name in (file.stem, *beside)), folder / ".."]


def locate_entries(entries: list[Entry], file: Path, finder: FileFinder) -> list[str]:
    """Resolve all paths from the one folder in which the first relative one is found."""
    starts = _starts(file)
    first = next((e.name for e in entries if not Path(e.name).is_absolute()), entries[0].name)
    start = next((start for start in starts if finder.find(start, first)), starts[0])
    paths, missing = [], []
    with progress("Finding images", len(entries)) as bar:
        for entry in entries:
            if path := finder.find(start, entry.name):
                paths.append(path)
            else:
                missing.append(f"{start / entry.name} (line {entry.line})")
            bar.update()
    if missing:
        raise ValueError(f"no such image: {some_of(missing)}")
    return paths


def _slashed(name: str) -> str:
    return name.replace("\\", "/")
