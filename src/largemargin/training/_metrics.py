"""``metrics.csv``: a row for every training step."""

import csv
import os
from itertools import islice
from pathlib import Path

import numpy as np

Row = dict[str, float]

_COLUMNS = (
    *("step", "loss", "lambda", "lr", "plain_loss", "margin_strength"),
    *("target_angle", "feature_norm", "test_loss", "test_error"),
)
_LONGEST_ROW = 4096


def rewind_metrics(file: Path, step: int) -> None:
    """Drop the rows after ``step``, which a run that resumes there will write again."""
    if step == 0 or not file.exists():
        file.write_text(",".join(_COLUMNS) + "\n", encoding="utf-8")
        return
    with file.open("rb+") as stream:
        stream.truncate(sum(map(len, islice(stream, 1 + step))))


def append_metrics(file: Path, rows: list[Row], *, durable: bool) -> None:
    """Add rows. ``durable`` waits for the disk, so that no checkpoint is ahead of its rows."""
    with file.open("a", encoding="utf-8", newline="") as stream:
        csv.DictWriter(stream, _COLUMNS, lineterminator="\n").writerows(rows)
        if durable:
            stream.flush()
            os.fsync(stream.fileno())


def replace_last_row(file: Path, row: Row) -> None:
    with file.open("rb+") as stream:
        start = stream.seek(max(0, file.stat().st_size - _LONGEST_ROW))
        stream.truncate(start + stream.read().rindex(b"\n", 0, -1) + 1)
    append_metrics(file, [row], durable=True)


def read_metrics(file: Path) -> dict[str, np.ndarray]:
    """Return each column, with NaN where a step has no value."""
    with file.open(encoding="utf-8-sig", newline="") as stream:
        rows = csv.reader(stream)
        header = next(rows, [])
        if not set(_COLUMNS) <= set(header):
            raise ValueError(f"{file} should have the columns {', '.join(_COLUMNS)}")
        # A kill can cut the last row short.
        cells = (cell or "nan" for row in rows if len(row) == len(header) for cell in row)
        table = np.fromiter(map(float, cells), np.float64).reshape(-1, len(header))
    return dict(zip(header, table.T, strict=True))


def metrics_until(file: Path, step: int) -> dict[str, np.ndarray]:
    """Return the columns as `rewind_metrics` will leave them."""
    if step == 0 or not file.exists():
        return {name: np.empty(0) for name in _COLUMNS}
    return {name: column[:step] for name, column in read_metrics(file).items()}
