"""Lists of pairs of images: by their paths, or in the format of LFW's ``pairs.txt``."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from largemargin.data import (
    PathIndex,
    Row,
    Table,
    composed,
    is_image_name,
    read_table,
    whole_number,
)
from largemargin.evaluation._trials import verdict_of

_Image = tuple[str, int] | str  # A class name and the image's number in that class, or a path.
_FOLDS = 10


@dataclass(frozen=True, eq=False)
class PairList:
    """The pairs of a file, in its order.

    Attributes:
        first: One image of each pair: its path, or its ``(class name, image number)``.
        second: The same for the other image.
        same: ``(P,)``, true where both show one class.
        folds: ``(P,)``, each pair's fold, from 0.
    """

    first: tuple[_Image, ...]
    second: tuple[_Image, ...]
    same: NDArray[np.bool_]
    folds: NDArray[np.int64]

    def rows(
        self, classes: Sequence[str], paths: Sequence[str | PathLike[str]]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Find the pairs' images in a data set.

        An image's number is the last number in its file's name, as in ``Name_0004.jpg``. A listed
        path may start in a folder above or below the one that ``paths`` start in.

        Args:
            classes: The class name of each image of the data set.
            paths: The path of each image.

        Returns:
            The positions of the first images, and of the second images.
        """
        positions: dict[_Image, list[int]] = defaultdict(list)
        for position, (name, path) in enumerate(zip(classes, paths, strict=True)):
            if numbers := re.findall(r"\d+", Path(path).stem):
                positions[composed(name), int(numbers[-1])].append(position)
        index = PathIndex(paths if any(isinstance(image, str) for image in self.first) else ())

        def find(image: _Image) -> int:
            if isinstance(image, str):
                if len(matches := index.matches(image)) == 1:
                    return matches[0]
                names = " and ".join(str(paths[match]) for match in matches[:2])
                problem = f"that could be both {names}" if matches else "the data has no such file"
                raise ValueError(f"The pairs name {image}, but {problem}.")
            found = positions[image]
            if len(found) == 1:
                return found[0]
            name, number = image
            problem = (
                f"both {paths[found[0]]} and {paths[found[1]]} have that number"
                if found
                else f"the data has no file such as {name}/{name}_{number:04d}.jpg"
            )
            raise ValueError(f"The pairs name image {number} of class {name!r}, but {problem}.")

        return np.array(list(map(find, self.first))), np.array(list(map(find, self.second)))


def read_pairs(path: str | PathLike[str]) -> PairList:
    """Read a list of pairs, as a table with any usual separator.

    Either each line has two paths and whether they show one class, such as ``a/1.jpg b/2.jpg 0``.
    The folds are then a column headed ``fold``, or else tenths of each kind of pair, in order.

    Or it is in the format of LFW's ``pairs.txt``. A line ``FOLDS N`` comes first (or ``N`` alone,
    for one fold). Each fold then has ``N`` lines ``name i j`` for same-class pairs and ``N`` lines
    ``name i other_name j``.
    """
    try:
        table = read_table(path, lambda cells: _has_paths(cells) or bool(_numbered_pair(cells)))
        by_path = table.rows and _has_paths(table.rows[0].cells)
        return _read_paths(table) if by_path else _read_numbered(table)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _has_paths(cells: list[str]) -> bool:
    return sum(map(is_image_name, cells)) == 2


def _read_paths(table: Table) -> PairList:
    rows = table.rows
    for row in rows:
        if not _has_paths(row.cells):
            raise ValueError(f"line {row.line}: expected two paths and 1 or 0, got {row.cells}.")
    first, second = zip(*(filter(is_image_name, row.cells) for row in rows), strict=True)
    fold = table.titles.index("fold") if "fold" in table.titles else None
    columns = (
        [verdict_of(row.cell(column)) for row in rows]
        for column in range(len(rows[0].cells))
        if column != fold and verdict_of(rows[0].cell(column)) is not None
    )
    readings = sorted({tuple(c) for c in columns}, key=lambda column: column.count(None))
    if not readings or None in readings[0]:
        row = rows[readings[0].index(None) if readings else 0]
        raise ValueError(
            f"line {row.line}: expected 1 or 0 for whether the two show one class, got {row.cells}."
        )
    if len(mixed := [c for c in readings if set(c) == {True, False}]) != 1:
        raise ValueError(
            "several columns could say whether a pair shows one class. Keep only that one."
            if mixed
            else "it needs both same-class and different-class pairs."
        )
    same = np.array(mixed[0], dtype=bool)
    if fold is not None:
        folds = np.unique([row.cell(fold) for row in rows], return_inverse=True)[1]
    else:
        folds, count = np.zeros(len(same), np.int64), min(_FOLDS, same.sum(), (~same).sum())
        for kind in (same, ~same):
            folds[kind] = np.arange(kind.sum()) * count // kind.sum()
    return PairList(first, second, same, folds)


def _read_numbered(table: Table) -> PairList:
    counted = [i for i, row in enumerate(table.above) if _counts(row)]
    if not counted:
        raise ValueError(
            "it has no line that gives the number of folds and of same-class pairs in each, "
            "such as '10 300'. Put one above the pairs, or list two paths and 1 or 0 on each line."
        )
    fold_count, per_kind = [1, *_counts(table.above[counted[-1]])][-2:]
    pairs = []
    for row in table.rows:
        if not (pair := _numbered_pair(row.cells)):
            raise ValueError(
                f"line {row.line}: expected 'name i j' or 'name i other_name j', got {row.cells}."
            )
        pairs.append(pair)
    same = np.array([first[0] == second[0] for first, second in pairs], dtype=bool)
    if len(pairs) != fold_count * 2 * per_kind:
        raise ValueError(
            f"it announces {fold_count} folds of {per_kind} same-class and {per_kind} "
            f"different-class pairs, {fold_count * 2 * per_kind} in all, but holds {len(pairs)}."
        )
    for fold, count in enumerate(same.reshape(fold_count, -1).sum(1), start=1):
        if count != per_kind:
            raise ValueError(
                f"fold {fold} must have {per_kind} same-class pairs, got {count}. "
                "Folds are runs of lines, so the file must not be sorted."
            )
    first, second = zip(*pairs, strict=True)
    return PairList(first, second, same, np.arange(len(pairs)) // (2 * per_kind))


def _counts(row: Row) -> list[int]:
    numbers = [whole_number(word) or 0 for cell in row.cells for word in cell.split()]
    return numbers if len(numbers) <= 2 and min(numbers) > 0 else []


def _numbered_pair(cells: list[str]) -> tuple[tuple[str, int], tuple[str, int]] | None:
    fields = [cell for cell in cells if cell]
    full = [*fields[:2], fields[0], fields[2]] if len(fields) == 3 else fields
    if len(full) != 4:
        return None
    first, second = map(whole_number, full[1::2])
    if first is None or second is None:
        return None
    return (composed(full[0]), first), (composed(full[2]), second)
