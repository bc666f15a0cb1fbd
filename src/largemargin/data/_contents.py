"""What every source of data returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from largemargin.data._parts import OTHER, TEST, TRAIN, VALIDATION, WHOLE
from largemargin.data._samples import Samples, joined

_ORDER = (WHOLE, TRAIN, TEST, VALIDATION, OTHER)


@dataclass(frozen=True)
class Contents:
    """All that a data set holds, before any of it is decoded.

    Attributes:
        parts: The samples of each part that it has.
        skipped: The names of what is not a sample, under the reason.
    """

    parts: dict[str, Samples]
    skipped: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of_files(
        cls,
        paths: Sequence[str],
        labels: Sequence[str],
        names: Sequence[str],
        parts: Sequence[str],
        skipped: dict[str, list[str]],
    ) -> "Contents":
        """Group files by their part."""
        files, classes, called, part_of = (
            np.array(column, dtype=object) for column in (paths, labels, names, parts)
        )
        masks = {part: part_of == part for part in set(parts)}
        found = {
            part: Samples.from_arrays(files[rows], list(classes[rows]), called[rows])
            for part, rows in masks.items()
        }
        return cls(found, skipped)

    def ordered(self) -> list[Samples]:
        """Return the parts, the training part first."""
        return [self.parts[part] for part in _ORDER if part in self.parts]

    def everything(self) -> Samples:
        """Return the samples of all parts."""
        return joined(self.ordered())

    def roles(self) -> tuple[str, str | None]:
        """Return the part to train on, and the one to test on: a labelled one if there is any."""
        first, *others = (part for part in _ORDER if part in self.parts)
        tests = [part for part in others if part != OTHER]
        if first == TEST and VALIDATION in tests and self.parts[TEST].class_names:
            return VALIDATION, TEST  # As in data sets of a development and a test part.
        return first, max(tests, key=lambda part: bool(self.parts[part].class_names), default=None)


class Source(Protocol):
    """A reader for one way to keep a data set."""

    def __call__(self, path: Path, /) -> Contents | None:
        """Return what lies at a path, or None if it is not of this kind."""
