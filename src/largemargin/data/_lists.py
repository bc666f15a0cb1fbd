"""Read a list or CSV file of image paths and labels."""

import csv
import io
import logging
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from largemargin.data._folders import TEST_NAMES, TRAIN_NAMES
from largemargin.data._images import IMAGE_SUFFIXES, is_image_name
from largemargin.data._samples import Samples, some_of

_LABEL_HEADERS = ("label", "labels", "class", "class_name", "category", "identity", "target")
_SPLIT_HEADERS = ("split", "subset")
_SEPARATORS = "\t,;|"
_PATH_THEN_LABEL = re.compile(
    rf"\s*\"?(.+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?:\s+(.*))?", re.IGNORECASE
)
# What spreadsheets and pandas leave where they have no value.
_NO_LABEL = re.compile(r"|NaN|n/a|#?N/A|#[A-Z/0]+[!?]")
_WHOLE_FLOAT = re.compile(r"-?\d+\.0+(e\+00)?|-?\d\.\d+e\+0\d", re.IGNORECASE)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def has_image(self) -> bool:
        return any(map(is_image_name, self.cells))


def read_list(file: Path) -> tuple[Samples, Samples | None]:
    """Return the images that a file lists, in two parts if it has a ``split`` column."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save the list as UTF-8.") from error
    try:
        return _read_rows(_parse(text), file.parent)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{file}: {error}") from error


def _parse(text: str) -> list[_Row]:
    """Split the text by the separator that sets the most image paths apart from their labels."""

    def score(rows: list[_Row]) -> tuple[int, int]:
        listed = [row for row in rows if row.has_image]
        return sum(len(row.cells) > 1 for row in listed), len(listed)

    # Enough lines to get past a title; the whole file is parsed only once.
    start = "\n".join(text.lstrip().split("\n", 200)[:200])
    separator = max(f"{_SEPARATORS} ", key=lambda candidate: score(_split(start, candidate)))
    return _split(text, separator)


def _split(text: str, separator: str) -> list[_Row]:
    if separator == " ":
        rows = []
        for number, line in enumerate(text.split("\n"), 1):
            match = _PATH_THEN_LABEL.fullmatch(line.rstrip())
            rows.append(_Row(number, [c for c in match.groups() if c] if match else line.split()))
    else:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [row for row in rows if any(row.cells) and (row.has_image or row[0][:1] != "#")]


def _read_rows(rows: list[_Row], folder: Path) -> tuple[Samples, Samples | None]:
    first = next((i for i, row in enumerate(rows) if row.has_image), None)
    if first is None:
        raise ValueError("no line names an image. Expected lines such as 'cats/1.jpg,cat'.")
    header = rows[first - 1].cells if first else []
    body = [row for row in rows[first:] if row.cells != header]
    path_column, label_column, split_column = _find_columns(header, body)
    labels = {row[label_column] for row in body} - {""}
    # Above the first image stand titles and the header, unless its label shows it to be data.
    body = [row for row in rows[:first] if row[label_column] in labels] + body

    entries: dict[str, _Row] = {}
    for row in body:
        name = row[path_column].replace("\\", "/")
        if not is_image_name(name):
            raise ValueError(f"line {row.line}: expected an image's path, got {name!r}")
        if labels and _NO_LABEL.fullmatch(label := row[label_column]):
            found = f", only {label!r}" if label else ""
            raise ValueError(f"line {row.line}: {name} has no label{found}")
        earlier = entries.setdefault(name, row)
        if any(earlier[column] != row[column] for column in (label_column, split_column)):
            raise ValueError(f"lines {earlier.line} and {row.line} disagree about {name}")
    if len(entries) < len(body):
        _log.warning("Using images that are listed again only once: %d.", len(body) - len(entries))
    _refuse_near_twins(labels)
    listed = [row[label_column] for row in entries.values()]
    if labels and all(_WHOLE_FLOAT.fullmatch(n) and float(n).is_integer() for n in labels):
        listed = [str(int(float(label))) for label in listed]  # Saved from a column of floats.
    samples = Samples.from_arrays(_locate(entries, folder), listed, list(entries))
    if split_column is None:
        return samples, None
    return _divide(samples, list(entries.values()), split_column)


def _find_columns(header: list[str], body: list[_Row]) -> tuple[int, int | None, int | None]:
    """Return the columns of the path, the label and the split."""
    titles = [re.sub(r"[\s-]+", "_", title.lower().strip("# ")) for title in header]

    def titled(names: tuple[str, ...]) -> int | None:
        return next((titles.index(name) for name in names if name in titles), None)

    path = next(i for i, cell in enumerate(body[0].cells) if is_image_name(cell))
    label, split = titled(_LABEL_HEADERS), titled(_SPLIT_HEADERS)
    used = {i for row in body for i, cell in enumerate(row.cells) if cell} - {path, split}
    if label is None:
        if len(used) > 1:
            raise ValueError(
                "several columns could hold the label. Give the right one the header 'label'."
            )
        return path, next(iter(used), None), split
    for row in body:
        if any(row.cells[len(header) :]):
            raise ValueError(
                f"line {row.line} has more cells than the header. "
                "Put quotes around values that contain the separator."
            )
    return path, label, split


def _refuse_near_twins(labels: set[str]) -> None:
    """Refuse 'Cat' beside 'cat', or '1.0' beside '1'. Single letters do differ by case."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        key = re.sub(r"^(\d+)\.0+$", r"\1", " ".join(label.split()))
        key = str(int(key)) if key.isdecimal() and not key.isascii() else key
        twin = seen.setdefault(key.casefold() if len(key) > 1 else key, label)
        if twin != label:
            raise ValueError(
                f"the labels {twin!r} and {label!r} look like one class. "
                "Spell them alike, or rename one."
            )


def _locate(entries: dict[str, _Row], folder: Path) -> np.ndarray:
    """Resolve all paths from the list's folder or, if the first is not there, the working one."""
    first = next(iter(entries))
    if not _find(folder, first) and _find(Path(), first):
        folder = Path()
    paths = [_find(folder, name) for name in entries]
    missing = [
        f"{folder / name} (line {row.line})"
        for path, (name, row) in zip(paths, entries.items(), strict=True)
        if path is None
    ]
    if missing:
        raise ValueError(f"no such image: {some_of(missing)}")
    return np.array([str(path) for path in paths], dtype=object)


def _find(folder: Path, name: str) -> Path | None:
    # macOS decomposes accents, so a list and the files beside it may spell a name differently.
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((path for spelled in spellings if (path := folder / spelled).is_file()), None)


def _divide(samples: Samples, rows: list[_Row], column: int) -> tuple[Samples, Samples | None]:
    parts = np.array([row[column].lower() for row in rows])
    for row, part in zip(rows, parts, strict=True):
        if part not in TRAIN_NAMES + TEST_NAMES:
            raise ValueError(
                f"line {row.line}: the split must be train, val or test, got {row[column]!r}"
            )
    in_train = np.isin(parts, TRAIN_NAMES)
    if in_train.all() or not in_train.any():
        return samples, None
    test = next(name for name in TEST_NAMES if name in parts)
    if unused := int((~in_train & (parts != test)).sum()):
        _log.warning("Not using the rows outside the train and %s splits: %d.", test, unused)
    return samples.select(in_train), samples.select(parts == test)
