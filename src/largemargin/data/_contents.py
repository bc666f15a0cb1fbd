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
        table: All samples in their own order, if the parts are the rows of one table.
        implied: Whether only the paths in that table divide it, which any other split overrules.
    """

    parts: dict[str, Samples]
    skipped: dict[str, list[str]] = field(default_factory=dict)
    table: Samples | None = None
    implied: bool = False

    def everything(self) -> Samples:
        """Return the samples of all parts."""
        return self.table or joined([self.parts[part] for part in _ORDER if part in self.parts])

    def without_implied_parts(self) -> "Contents":
        return Contents({WHOLE: self.everything()}) if self.implied else self

    def roles(self) -> tuple[str, str | None]:
        """Return the part to train on, and the one to test on: a labelled one if there is any."""
        first, *others = (part for part in _ORDER if part in self.parts)
        tests = [part for part in others if part != OTHER]
        if first == TEST and VALIDATION in tests and self.parts[TEST].class_names:
            return VALIDATION, TEST  # As in data sets of a development and a test part.
        return first, max(tests, key=lambda part: bool(self.parts[part].class_names), default=None)


def by_part(samples: Samples, parts: Sequence[str] | np.ndarray) -> dict[str, Samples]:
    """Group samples by the part that each belongs to. A part has only the classes that it uses."""
    names = np.asarray(parts, dtype=object)
    if len(distinct := set(parts)) == 1:
        return {str(distinct.pop()): samples}
    return {
        str(part): samples.select(names == part).without_empty_classes()
        for part in sorted(distinct)
    }


class Source(Protocol):
    """A reader for one way to keep a data set."""

    def __call__(self, path: Path, /) -> Contents | None:
        """Return what lies at a path, or None if it is not of this kind."""
