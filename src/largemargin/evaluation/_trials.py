"""Trial lists in the formats of VoxCeleb and Kaldi."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from largemargin.data import PathIndex, Row, Table, read_table, truth_of

_VERDICTS = {
    **dict.fromkeys(("same", "match", "matched", "genuine", "target", "positive"), True),
    **dict.fromkeys(("different", "diff", "mismatch", "mismatched", "impostor"), False),
    **dict.fromkeys(("imposter", "nontarget", "negative"), False),
}
_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,3}$")
_HEADER = re.compile(r"(enrol|test|utt|file|path|name|first|second|model)[a-z_ ]*[12]?", re.I)
_ROWS_JUDGED = 1000

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Trials:
    """The trials of a file, in its order.

    Attributes:
        first: ``(P,)``, the position of each trial's enrolment side among the names.
        second: ``(P,)``, the position of its test side.
        same: ``(P,)``, true for a target trial; None if the file has no labels.
        listed: ``(P, 2)``, the two names as the file spells them.
    """

    first: NDArray[np.int64]
    second: NDArray[np.int64]
    same: NDArray[np.bool_] | None
    listed: NDArray[np.object_]


def read_trials(path: str | PathLike[str], names: Iterable[object]) -> Trials:
    """Read lines of ``1 enrol test``, of ``enrol test target``, or of two names alone.

    Args:
        path: The list. Its labels are ``1`` and ``0``, or ``target`` and ``nontarget``.
        names: The name of each embedding. The list may start a path in another folder, and either
            may leave out the suffix.

    Raises:
        ValueError: A name is unknown or ambiguous, or a label is neither. It gives the line.
    """
    index, label_of = _Names(names), cache(verdict_of)

    def is_record(cells: list[str]) -> bool:
        named = len(cells) > 1 and any(map(index.matches, cells))
        return named or (len(cells) == 3 and any(label_of(cell) is not None for cell in cells[::2]))

    try:
        table = read_table(path, is_record)
        if not table.rows:
            raise ValueError(f"no line is a trial of these names, such as {index.names[:2]}.")
        width, sides, label_column = _columns(table.rows[:_ROWS_JUDGED], index)
        _check_titles(table, width)
        if len(table.titles) > sides[1] and table.titles[sides[1]].startswith("enrol"):
            sides.reverse()
        positions, listed, labels = [], [], []
        for row in table.rows:
            if _width(row) != width:
                raise ValueError(f"line {row.line}: expected {width} fields, got {row.cells}.")
            for column in sides:
                listed.append(row.cells[column])
                positions.append(index.find(row.cells[column], row.line))
            if label_column is not None:
                labels.append(label_of(row.cells[label_column]))
                if labels[-1] is None:
                    raise ValueError(
                        f"line {row.line}: the label must be 1, 0, target or nontarget, "
                        f"got {row.cells[label_column]!r}."
                    )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    first, second = np.array(positions).reshape(-1, 2).T
    same = np.array(labels) if labels else None
    return Trials(first, second, same, np.array(listed, dtype=object).reshape(-1, 2))


def verdict_of(cell: str) -> bool | None:
    """Return whether a label says that a pair shows one class, or None if it is no label."""
    return _VERDICTS.get(cell.lower(), truth_of(cell))


def _width(row: Row) -> int:
    """Count a row's cells, less the empty ones that a spreadsheet leaves at its end."""
    width = len(row.cells)
    while not row.cells[width - 1]:
        width -= 1
    return width


def _columns(rows: list[Row], index: "_Names") -> tuple[int, list[int], int | None]:
    """Return the number of columns, the two that hold names, and the labels' if there is one."""
    width = max(2, Counter(map(_width, rows)).most_common(1)[0][0])
    if width == 2:
        return width, [0, 1], None
    cells = [[row.cell(column) for row in rows] for column in range(width)]
    named = [sum(bool(index.matches(cell)) for cell in column) for column in cells]
    labelled = [sum(verdict_of(cell) is not None for cell in column) for column in cells]
    merits = [(count, -names) for count, names in zip(labelled, named, strict=True)]
    label = merits.index(max(merits))
    others = sorted(set(range(width)) - {label}, key=lambda column: -named[column])
    third_as_good = width > 3 and named[others[2]] == named[others[1]] > 0
    if third_as_good or (labelled[label] and merits.count(merits[label]) > 1):
        raise ValueError(
            f"line {rows[0].line}: cannot tell the names from the label in {rows[0].cells}. "
            "Write two names, and then target or nontarget."
        )
    return width, sorted(others[:2]), label


def _check_titles(table: Table, width: int) -> None:
    """Make sure that a trial at the top, with no known name, does not pass for a title."""
    for row in table.above:
        if _width(row) == width and not _is_header(row):
            if width == 2:
                raise ValueError(f"line {row.line}: no embedding is named {row.cells[0]!r}.")
            _log.warning("Taking line %d for a title: %s", row.line, " ".join(row.cells))


def _is_header(row: Row) -> bool:
    return sum(bool(_HEADER.fullmatch(cell)) for cell in row.cells) >= 2


class _Names:
    """Finds embeddings by name: as spelled, or else by the end of a path."""

    def __init__(self, names: Iterable[object]) -> None:
        self.names = [str(name) for name in names]
        self._found: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._found.setdefault(name, []).append(position)

    @cached_property
    def _stems(self) -> PathIndex:
        return PathIndex(_SUFFIX.sub("", name) for name in self.names)

    def matches(self, name: str) -> Sequence[int]:
        if name not in self._found:
            suffix = _suffix_of(name)
            near = self._stems.matches(_SUFFIX.sub("", name))
            self._found[name] = [
                i for i in near if not suffix or _suffix_of(self.names[i]) in ("", suffix)
            ]
        return self._found[name]

    def find(self, name: str, line: int) -> int:
        if len(found := self.matches(name)) == 1:
            return found[0]
        if not found:
            raise ValueError(
                f"line {line}: no embedding is named {name!r}. Their names are like "
                f"{self.names[0]!r}."
            )
        twins = " and ".join(f"{self.names[i]!r} (row {i})" for i in found[:2])
        raise ValueError(f"line {line}: {name!r} could be both {twins}.")


def _suffix_of(name: str) -> str:
    return found[0].lower() if (found := _SUFFIX.search(name)) else ""
