"""Find the samples of a run of format version 1, which recorded only a fingerprint of them.

Such a run must go on with the classes and parts that it began with, so their rules are frozen here.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from largemargin.data._contents import Contents
from largemargin.data._folders import files_below, walk
from largemargin.data._holding_out import stratified
from largemargin.data._images import is_image_name
from largemargin.data._layout import Folder
from largemargin.data._lists import locate_entries, read_entries, with_whole_numbers
from largemargin.data._paths import FileFinder
from largemargin.data._samples import Samples
from largemargin.data._sources import DIGITS, open_data

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")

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
    """Yield the data as it was read with a column of parts, and without: few were understood."""
    path = Path(data)
    if path.is_file() and path.suffix.lower() != ".npz":
        finder = FileFinder()
        entries = with_whole_numbers(read_entries(path, finder))
        entries = list({entry.name: entry for entry in entries}.values())
        _, names, labels, parts = zip(*entries, strict=True)
        files = np.array(locate_entries(entries, path, finder), dtype=object)
        table = Samples.from_arrays(files, labels, names)
        divided = {part: table.select(np.array(parts) == part) for part in set(parts)}
        contents = Contents(divided, table=table)
    else:
        contents = open_data(data, quiet=True)
    first, second = contents.roles()
    if data != DIGITS and path.is_dir() and contents.parts[first].on_disk:
        yield _read_folder(path)
        return
    yield contents.parts[first], contents.parts[second] if second else None
    if second and contents.table:
        yield contents.table, None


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
