"""What the commands write: reports, CSV tables and ``.npz`` archives."""

import csv
import logging
import re
import sys
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from largemargin._files import refuse_existing, replacing
from largemargin._progress import progress
from largemargin.data import Samples
from largemargin.training import MOST_PAIRED

# A spreadsheet would run such a cell as a formula. A plain signed number is safe.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")
_ROWS_A_WRITE = 1024

_log = logging.getLogger(__name__)


def check_output(out: str, overwrite: bool) -> Path:
    """Return the file to write, after refusing what would fail or do harm once the work is done."""
    file = Path(out)
    if file.suffix.lower() not in (".csv", ".npz"):
        raise ValueError(f"--out must end in .csv or .npz, got {out}")
    refuse_existing(file, overwrite)
    return file


def write_npz(file: Path, samples: Samples, **arrays: Any) -> None:
    """Write arrays beside the samples' names and labels, all readable without pickle."""
    if samples.class_names:
        arrays["labels"] = samples.label_names.astype(str)
    with replacing(file) as partial, partial.open("wb") as stream:
        np.savez(stream, names=samples.names.astype(str), **arrays)
    _log.info("Wrote %s samples to %s", f"{len(samples):,}", file)


def write_csv(file: Path | None, samples: Samples, columns: dict[str, np.ndarray]) -> None:
    """Write a row for each sample, to a file or else to standard output."""
    labels = {"label": samples.label_names} if samples.class_names else {}
    table = {"path" if samples.on_disk else "row": samples.names, **labels, **columns}
    if file is None:
        write_table(sys.stdout, table)
        return
    with (
        replacing(file) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        write_table(stream, table)
    _log.info("Wrote %s samples to %s", f"{len(samples):,}", file)


def write_table(stream: TextIO, table: dict[str, np.ndarray]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(table)
    count = max(map(len, table.values()))
    with progress("Writing", count, "row") as bar:
        for start in range(0, count, _ROWS_A_WRITE):
            block = [_cells(column[start : start + _ROWS_A_WRITE]) for column in table.values()]
            writer.writerows(zip(*block, strict=True))
            bar.update(0 if stream.isatty() else len(block[0]))


def _cells(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "f":
        return [f"{value:.9g}" for value in values.tolist()]  # Nine digits hold any float32.
    return [f"'{text}" if _FORMULA.match(text) else text for text in map(str, values)]


def format_report(report: dict[str, Any]) -> str:
    """Return what `evaluate` found as lines for people."""
    part = "" if report["split"] == "all" else f", {report['split']} split"
    lines = {"samples": f"{report['samples']:,} in {report['classes']:,} classes{part}"}
    lines["accuracy"] = "none: the model knows none of these classes"
    if report["accuracy"] is not None:
        known = f"{report['known_samples']:,} samples of known classes"
        lines["accuracy"] = f"{report['accuracy']:.2%} on {known}"
    if report["eer"] is None:
        lines["EER"] = (
            f"none: it needs two classes, two samples of one, and at most {MOST_PAIRED:,}"
        )
    else:
        lines["EER"] = f"{report['eer']:.2%}"
        lines |= {f"TAR at FAR {far}": f"{tar:.2%}" for far, tar in report["tar_at_far"].items()}
        lines["recall@1"] = f"{report['recall_at_1']:.2%}"
    if pairs := report["pairs"]:
        lines["pair accuracy"] = (
            f"{pairs['accuracy']:.2%} +- {pairs['standard_error']:.2%} "
            f"on {pairs['count']:,} pairs in {pairs['folds']} folds"
        )
    width = max(map(len, lines)) + 2
    return "\n".join(f"{name:{width}}{value}" for name, value in lines.items())
