"""Find the samples of a run of format version 1, which recorded only a fingerprint of them.

Such a run must go on with the classes and parts that it began with, so their rules are frozen here.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from largemargin.data._folders import files_below, walk
from largemargin.data._holding_out import stratified
from largemargin.data._images import IMAGE_SUFFIXES, is_image_name
from largemargin.data._layout import Folder
from largemargin.data._lists import Entry, locate_entries
from largemargin.data._parts import WHOLE
from largemargin.data._paths import FileFinder
from largemargin.data._samples import Samples
from largemargin.data._sources import DIGITS, open_data
from largemargin.data._tables import read_text, whole_number

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_SPACED = re.compile(rf'"?(.+(?:{_SUFFIX}))"?\s+(.*)', re.IGNORECASE)

_Parts = tuple[Samples, Samples | None]


def is_format_1(record: dict[str, Any]) -> bool:
    return "labels" not in record


def parts_of_run(data: str | Path, record: dict[str, Any]) -> _Parts | None:
    """Return the run's training and test samples, or None if ``data`` is not what it began on."""
    for train, test in _readings(data):
        if train.fingerprint() == record["fingerprint"]:
            if record["test_fraction"] is None:
                return train, test
            held = stratified(train.labels, record["test_fraction"], record["split_seed"])
            return train.select(~held), train.select(held)
    return None


def _readings(data: str | Path) -> Iterator[_Parts]:
    """Yield each way that the data may have been read. The fingerprint tells which it was."""
    path = Path(data)
    if path.is_file() and path.suffix.lower() != ".npz":
        lines = re.split("\r\n|\n|\r", read_text(path))
        for separator in "\t,;| ":
            yield from _list_readings(path, _split(lines, separator))
        return
    contents = open_data(data, quiet=True)
    first, second = contents.roles()
    if data != DIGITS and path.is_dir() and contents.parts[first].on_disk:
        yield _read_folder(path)
        return
    yield contents.parts[first], contents.parts[second] if second else None
    if second and contents.table:  # Few arrays of parts were understood.
        yield contents.table, None


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """Return the rows that name an image. After spaces, all the rest of a line was one cell."""
    if separator == " ":
        return [list(m.groups()) for line in lines if (m := _SPACED.fullmatch(line.strip()))]
    rows: list[list[str]] = []
    with suppress(csv.Error):
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in cells]
    return [row for row in rows if len(row) > 1 and any(map(is_image_name, row))]


def _list_readings(file: Path, rows: list[list[str]]) -> Iterator[_Parts]:
    """Try each column as the label, with each column that could name the parts, and with none."""
    if not rows:
        return
    path = next(place for place, cell in enumerate(rows[0]) if is_image_name(cell))
    named = {row[path].replace("\\", "/"): row for row in rows if path < len(row)}
    entries = [Entry(0, name, "", WHOLE) for name in named]
    try:
        files = np.array(locate_entries(entries, file, FileFinder()), dtype=object)
    except ValueError:
        return
    columns = list(zip_longest(*named.values(), fillvalue=""))
    del columns[path]
    divisions = [
        np.char.lower(column)
        for column in columns
        if all(cell.lower() in _TRAIN_NAMES + _TEST_NAMES for cell in column)
    ]
    for column in columns:
        numbers = [whole_number(cell) for cell in column]
        for labels in [column] if None in numbers else [column, tuple(map(str, numbers))]:
            table = Samples.from_arrays(files, labels, list(named))
            for parts in divisions:
                for test in (name for name in _TEST_NAMES if name in parts):
                    yield table.select(np.isin(parts, _TRAIN_NAMES)), table.select(parts == test)
            yield table, None


def _read_folder(root: Path) -> _Parts:
    tree = dict(walk(root))
    top = {folder[0].lower(): folder for folder in tree if len(folder) == 1}
    nested = {folder[:1] for folder in tree if len(folder) > 1}
    train = next((top[name] for name in _TRAIN_NAMES if name in top), None)
    tests = [top[name] for name in _TEST_NAMES if name in top]

    def below(start: Folder) -> Samples:
        classes: dict[Folder, str] = {}
        names, labels = [], []
        for folder, files in tree.items():
            if folder[: len(start)] == start:
                images = list(filter(is_image_name, files))
                own = "/".join(folder[len(start) :]) if images else ""
                classes[folder] = classes.get(folder[:-1]) or own
                names += ["/".join((*folder, file)) for file in images]
                labels += [classes[folder]] * len(images)
        return files_below(root, names, labels)

    if train is None or not (tests or train in nested):
        return below(()), None
    test = max(tests, key=nested.__contains__, default=None)
    return below(train), below(test) if test else None
