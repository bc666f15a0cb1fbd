"""The one reader of text tables: their encoding, separator, quotes, titles and header."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

from largemargin.data._text import words_of

_SEPARATORS = "\t;|, "  # The rarer a mark is within a cell, the sooner it is believed.
_BLANK = f'{_SEPARATORS}"`-:='  # Empty cells, and the rules and fences of Markdown.
_LINES_TRIED = 200
_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')
_WHOLE_FLOAT = re.compile(r"[-+]?\d+[.,]0+|[-+]?\d(\.\d+)?e\+\d\d", re.IGNORECASE)
# What spreadsheets, pandas, R and databases write where they have no value.
_MISSING = re.compile(r"|NaN|nan|NAN|n/a|#?N/A|NA|<NA>|NULL|null|None|\\N|#[A-Z/0]+[!?]")

IsRecord = Callable[[list[str]], bool]


class Row(NamedTuple):
    """A line of a table.

    Attributes:
        line: Its number, from 1.
        cells: Without quotes and outer spaces.
        text: The line itself if spaces separate its cells, as a value may then span several.
    """

    line: int
    cells: list[str]
    text: str | None = None

    def cell(self, column: int | None) -> str:
        """Return a cell, or ``""`` if the row ends before it."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """A table without its empty lines, ``#`` comments and repeated headers.

    Attributes:
        above: The lines before the first record: titles, and last the header if there is one.
        rows: The first record and all that follows it, records or not.
    """

    above: list[Row]
    rows: list[Row]

    @property
    def titles(self) -> list[str]:
        """The cells of the last line above the rows, spelled as in ``class_name``."""
        return ["_".join(words_of(cell)) for cell in self.above[-1].cells] if self.above else []


def read_text(path: str | PathLike[str]) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32."""
    content = Path(path).read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not UTF-8 or UTF-16 text, and its code page cannot be known. "
            "Save it as UTF-8."
        ) from None


def read_table(path: str | PathLike[str], is_record: IsRecord) -> Table:
    """Read a table that tabs, semicolons, bars, commas or spaces separate.

    Args:
        path: The file. Errors name the line, and leave it to the caller to name the file.
        is_record: Tells whether cells are a row of data. The separator is the one that makes the
            most lines into records, and the first record ends the titles and the header.
    """
    lines = re.split("\r\n|\n|\r", read_text(path).replace("\ufeff", ""))
    tried = list(islice((line for line in lines if line.strip(_BLANK)), _LINES_TRIED))

    def score(separator: str) -> tuple[int, int]:
        records = [cells for line in tried if is_record(cells := _split(line, separator))]
        return sum(len(cells) > 1 for cells in records), len(records)

    above: list[Row] = []
    rows: list[Row] = []
    for row, record in _parse(lines, max(_SEPARATORS, key=score), is_record):
        comment = (row.text and row.cells[0] == "#") or row.cells[0].startswith("# ")
        if record and not comment:
            rows.append(row)
        elif not rows:
            if not row.cells[0].startswith("#"):
                above.append(row)
            elif not record:  # NumPy writes its header as a comment.
                first = row.cells[0].lstrip("# ")
                cells = [first, *row.cells[1:]] if first or not row.text else row.cells[1:]
                above += [row._replace(cells=cells)] if _is_header(cells) else []
        elif not row.cells[0].startswith("#") and not (above and row.cells == above[-1].cells):
            rows.append(row)
    return Table(above, rows)


def whole_number(cell: str) -> int | None:
    """Return the integer that a cell holds, also if it was saved as ``4.0`` or ``4e+00``."""
    if cell.isdecimal() or (cell[:1] in "+-" and cell[1:].isdecimal()):
        return int(cell)
    if _WHOLE_FLOAT.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return None


def is_missing(cell: str) -> bool:
    """Return whether a cell is one of the usual spellings of no value."""
    return bool(_MISSING.fullmatch(cell))


def truth_of(cell: str) -> bool | None:
    """Return what a cell such as ``1``, ``FALSE`` or ``yes`` says, if it is one."""
    if (number := whole_number(cell)) is not None:
        return {1: True, 0: False, -1: False}.get(number)
    words = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
    return words.get(cell.lower())


def _is_header(cells: list[str]) -> bool:
    return any(re.fullmatch("labels?|class|path|file(name)?", cell.lower()) for cell in cells)


def _parse(lines: Sequence[str], separator: str, is_record: IsRecord) -> Iterator[tuple[Row, bool]]:
    index = 0
    while index < len(lines):
        line, mark, number = lines[index], separator, index + 1
        cells, index = _split(line, mark), index + 1
        if mark != " " and line.count('"') % 2:
            # A quoted cell may span lines, but a quote that is never closed must swallow no record.
            following = (lines[i] for i in range(index, len(lines)))
            spare = takewhile(lambda text: not is_record(_split(text, separator)), following)
            pieces = (f"{text}\n" for text in chain([line], spare))
            reader = csv.reader(pieces, delimiter=mark, skipinitialspace=True, strict=True)
            with suppress(csv.Error):
                cells, index = [cell.strip() for cell in next(reader)], number - 1 + reader.line_num
        if not line.strip(_BLANK) or not any(cells):
            continue
        record = is_record(cells)
        if not record and len(cells) == 1:  # Joined files need not agree on their separator.
            mark = next((m for m in _SEPARATORS if is_record(_split(line, m))), separator)
            cells, record = (cells, False) if mark == separator else (_split(line, mark), True)
        yield Row(number, cells, line.strip() if mark == " " else None), record


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return [quoted or bare for quoted, bare in _WORD.findall(line)]
    # An odd quote is a stray one, or a cell's own, as in 5" nail.
    stray = line.count('"') % 2
    quoting: Literal[0, 3] = csv.QUOTE_NONE if stray else csv.QUOTE_MINIMAL
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, quoting=quoting)
        cells = [cell.strip() for cell in next(reader)]
    except csv.Error:  # A NUL, or a cell of over 128 KiB: this is no table.
        return [line]
    return [cell.strip('"') if cell.startswith('"') else cell for cell in cells] if stray else cells
