"""Which column of a list holds the path, the label and the part."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from largemargin.data._images import is_image_name
from largemargin.data._parts import TEST, TRAIN, is_part, part_of
from largemargin.data._tables import Row, Table, truth_of, whole_number

_LABEL_TITLES = (
    *("label", "labels", "class", "class_name", "category", "identity", "target", "classname"),
    *("label_name", "category_name", "class_label", "class_id", "label_id", "category_id"),
)
_SPLIT_TITLES = ("split", "subset", "partition")
_PERHAPS_SPLIT_TITLES = ("set", "phase", "stage", "mode", "usage", "dataset", "data_set", "fold")
_PATH_TITLES = (
    *("path", "filepath", "file_path", "image_path", "img_path"),
    *("image", "img", "file", "filename", "file_name"),
)
_INDEX_TITLES = ("", "unnamed_0", "index", "idx", "row", "no", "nr", "id", "image_id")
_NEVER_LABELS = ("width", "height", "note", "notes", "comment", "comments", "url", "date")
_MOST_PARTS = 5


class Columns(NamedTuple):
    """The roles of a list's columns, and the part that each value of ``split`` means."""

    path: int
    label: int | None
    split: int | None
    parts: dict[str, str]


def regroup_words(table: Table, exists: Callable[[str], bool]) -> Table:
    """Join again the words of paths and labels that spaces have torn apart."""
    spaced = [i for i, row in enumerate(table.rows) if row.text and _path_column(row) is not None]
    quoted = any('"' in str(table.rows[i].text) for i in spaced)
    if not spaced or (quoted and len({len(row.cells) for row in table.rows}) == 1):
        return table
    pieces = [_around_path(table.rows[i], exists) for i in spaced]
    befores, paths, afters = (list(column) for column in zip(*pieces, strict=True))
    titles = table.titles
    label = _titled(titles, _LABEL_TITLES)
    above, widest = table.above, max(len(table.rows[i].cells) for i in spaced)
    if label is not None and (len(titles) > widest or label == 0 == len(befores[0])):
        above, label = [], None  # A title such as `Class list`, not a header.
    if label is None:
        befores, afters = _grouped(befores), _grouped(afters)
    rows = list(table.rows)
    for i, before, path, after in zip(spaced, befores, paths, afters, strict=True):
        cells = [*before, path, *after]
        if label is not None and (surplus := len(cells) - len(titles)) > 0:
            cells[label : label + surplus + 1] = [" ".join(cells[label : label + surplus + 1])]
        rows[i] = rows[i]._replace(cells=cells)
    return Table(above, rows)


def find_columns(table: Table, classes: Collection[str] = ()) -> Columns:
    """Decide the columns' roles by their titles, or else by what they hold.

    ``classes`` are names that are known to be classes, and so tell the label's column.
    """
    rows = [row for row in table.rows if _path_column(row) is not None]
    width = max(len(row.cells) for row in rows)
    columns = {i: [row.cell(i) for row in rows] for i in range(width)}
    columns = {i: cells for i, cells in columns.items() if any(cells)}
    titles = table.titles
    if len(titles) == width - 1 > 1 and _is_index(columns.get(0, [])):
        titles = ["", *titles]  # R gives its row names no title.
    images = [i for i in columns if is_image_name(rows[0].cell(i))]
    path = _titled(titles, _PATH_TITLES)
    if path is None or path not in images:
        path = images[0]
    label = _titled(titles, _LABEL_TITLES)
    if label in images:
        label = None
    others = {i: cells for i, cells in columns.items() if i not in (*images, label)}
    split, parts = _find_split(titles, others, has_label=label is not None)
    others = {i: cells for i, cells in others.items() if i != split}
    if label is None:
        header = titles if len(titles) > max(columns) else []
        return Columns(path, _infer_label(header, others, set(classes)), split, parts)
    for row in rows:
        if any(row.cells[len(titles) :]):
            raise ValueError(
                f"line {row.line} has more cells than the header. "
                "Put quotes around values that contain the separator."
            )
    return Columns(path, label, split, parts)


def _find_split(
    titles: list[str], columns: dict[int, list[str]], has_label: bool
) -> tuple[int | None, dict[str, str]]:
    for i, cells in sorted(
        columns.items(), key=lambda c: _title(titles, c[0]) not in _SPLIT_TITLES
    ):
        title, values = _title(titles, i), set(cells)
        parts = {value: part for value in values if (part := part_of(value))}
        plain = set(filter(is_part, parts))
        divides = TRAIN in parts.values() and len(set(parts.values())) > 1
        if title in _SPLIT_TITLES or (title in _PERHAPS_SPLIT_TITLES and plain):
            return i, parts
        # With no other column, `train` and `test` may as well be classes.
        divides &= values - {""} == set(parts) or (len(plain) > 1 and len(values) <= _MOST_PARTS)
        if (has_label or len(columns) > 1) and (plain == values or divides):
            return i, parts
        if (marked := part_of(title)) and all(truth_of(value) is not None for value in values):
            other = TEST if marked == TRAIN else TRAIN  # As in fastai's `is_valid`.
            return i, {value: marked if truth_of(value) else other for value in values}
    return None, {}


def _infer_label(titles: list[str], columns: dict[int, list[str]], classes: set[str]) -> int | None:
    def is_bookkeeping(i: int) -> bool:
        if titles and titles[i] in _NEVER_LABELS:
            return True
        if titles:
            return titles[i] in _INDEX_TITLES and len(set(columns[i])) == len(columns[i])
        return i == 0 and len(columns) > 1 and _is_index(columns[i])

    found = [i for i in columns if not is_bookkeeping(i)]
    if len(found) > 1 and classes:
        found = [i for i in found if classes.issuperset(columns[i])] or found
    if len(found) > 1:
        # Columns that group the rows alike, such as a class's number and name, are one label.
        sizes = {len(set(columns[i])) for i in found}
        groups = len(set(zip(*(columns[i] for i in found), strict=True)))
        if sizes != {groups} or groups == len(columns[found[0]]):
            raise ValueError(
                "several columns could hold the label. Give the right one the header 'label'."
            )
    return min(found, key=lambda i: whole_number(columns[i][0]) is not None, default=None)


def _is_index(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells) and all(whole_number(cell) is not None for cell in cells)


def _title(titles: list[str], column: int) -> str:
    return titles[column] if column < len(titles) else ""


def _titled(titles: list[str], names: tuple[str, ...]) -> int | None:
    return next((titles.index(name) for name in names if name in titles), None)


def _path_column(row: Row) -> int | None:
    return next((i for i, cell in enumerate(row.cells) if is_image_name(cell)), None)


def _around_path(row: Row, exists: Callable[[str], bool]) -> tuple[list[str], str, list[str]]:
    """Return the words before a row's path, the path, and the words after it."""
    last, words, text = _path_column(row), row.cells, row.text
    assert last is not None
    assert text is not None
    if last == 0 or '"' in text:
        return words[:last], words[last], words[last + 1 :]
    # Only the disk can tell `0 a.png` from `my photo.png`.
    head = text.rsplit(None, len(words) - last - 1)[0]
    paths = [head.split(None, first)[-1] for first in range(last + 1)]
    unfound = 0 if last + 1 < len(words) else last
    first = next((i for i, path in enumerate(paths) if exists(path)), unfound)
    return words[:first], paths[first], words[last + 1 :]


def _grouped(rows: list[list[str]]) -> list[list[str]]:
    """Make one cell of each row's words, but for numbers and parts that all rows have at an end."""

    def is_column(end: int) -> bool:
        if min(map(len, rows)) < 2:
            return False
        values = {words[end] for words in rows}
        parts = set(map(part_of, values))
        if all(map(is_part, values)) or (TRAIN in parts and None not in parts and len(parts) > 1):
            return True
        others = {tuple(words[1:] if end == 0 else words[:-1]) for words in rows}
        # In `class 1` and `class 2`, the number is all that tells the labels apart.
        named = len(others) == 1 and not any(word.isdecimal() for word in next(iter(others)))
        return not named and all(
            value.replace(".", "", 1).lstrip("-").isdecimal() for value in values
        )

    if is_column(-1):
        firsts = _grouped([words[:-1] for words in rows])
        return [[*first, words[-1]] for first, words in zip(firsts, rows, strict=True)]
    if is_column(0):
        lasts = _grouped([words[1:] for words in rows])
        return [[words[0], *last] for last, words in zip(lasts, rows, strict=True)]
    return [[" ".join(words)] if words else [] for words in rows]
