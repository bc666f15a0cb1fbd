"""Pair lists in the format of LFW's ``pairs.txt``."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_Image = tuple[str, int]  # A class name, and the image's number in that class.


@dataclass(frozen=True, eq=False)
class PairList:
    """The pairs of a file, in its order.

    Attributes:
        first: The ``(class name, image number)`` of one image of each pair.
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

        An image's number is the last number in its file's name, as in ``Name_0004.jpg``.

        Args:
            classes: The class name of each image of the data set.
            paths: The path of each image.

        Returns:
            The positions of the first images, and of the second images.
        """
        positions: dict[_Image, list[int]] = defaultdict(list)
        for position, (name, path) in enumerate(zip(classes, paths, strict=True)):
            if numbers := re.findall(r"\d+", Path(path).stem):
                positions[_composed(name), int(numbers[-1])].append(position)

        def find(image: _Image) -> int:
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
    """Read a UTF-8 pair list in the format of LFW's ``pairs.txt``.

    A line ``FOLDS N`` comes first (or ``N`` alone, for one fold). Each fold then has ``N`` lines
    ``name i j`` for same-class pairs and ``N`` lines ``name i other_name j``. Tabs, spaces,
    commas, semicolons or bars separate the fields. Empty lines, ``#`` comments and a title
    above the counts are skipped.
    """
    lines = _fields_by_line(Path(path))
    for _, fields in lines:
        if len(fields) <= 2 and all(field.isdecimal() and int(field) for field in fields):
            fold_count, per_kind = [1, *map(int, fields)][-2:]
            break
    else:
        raise ValueError(
            f"{path} has no line that gives the number of folds and of same-class pairs in each, "
            "such as '10 300'. Put one above the pairs."
        )

    pairs = [_pair(fields, f"{path}, line {number}") for number, fields in lines]
    same = np.array([first[0] == second[0] for first, second in pairs], dtype=bool)
    if len(pairs) != fold_count * 2 * per_kind:
        raise ValueError(
            f"{path} announces {fold_count} folds of {per_kind} same-class and {per_kind} "
            f"different-class pairs, {fold_count * 2 * per_kind} in all, but holds {len(pairs)}."
        )
    for fold, count in enumerate(same.reshape(fold_count, -1).sum(1), start=1):
        if count != per_kind:
            raise ValueError(
                f"{path}: fold {fold} must have {per_kind} same-class pairs, got {count}. "
                "Folds are runs of lines, so the file must not be sorted."
            )
    first, second = zip(*pairs, strict=True)
    return PairList(first, second, same, np.arange(len(pairs)) // (2 * per_kind))


def _fields_by_line(path: Path) -> Iterator[tuple[int, list[str]]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        # Only the first of these that a line has separates, so names may hold the later ones.
        separator = next((mark for mark in "\t;|," if mark in line), " ")
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
        fields = [cell.strip() for cell in cells if cell.strip()]
        if fields and not line.startswith("#"):
            yield number, fields


def _pair(fields: list[str], where: str) -> tuple[_Image, _Image]:
    full = [*fields[:2], fields[0], fields[2]] if len(fields) == 3 else fields
    # Data frames write whole numbers as 4.0 in a column that has empty cells.
    numbers = [cell.removesuffix(".0") for cell in full[1::2]]
    if len(full) != 4 or not all(map(str.isdecimal, numbers)):
        raise ValueError(f"{where}: expected 'name i j' or 'name i other_name j', got {fields}.")
    return (_composed(full[0]), int(numbers[0])), (_composed(full[2]), int(numbers[1]))


def _composed(name: str) -> str:
    """Spell accents one way, as macOS's file names and typed text differ."""
    return unicodedata.normalize("NFC", name)
