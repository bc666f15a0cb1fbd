"""The one rule by which a folder, a file, a cell or an array names a part of a data set."""

import re
from functools import lru_cache
from typing import NamedTuple

from largemargin.data._text import words_of

TRAIN, VALIDATION, TEST = "train", "validation", "test"
WHOLE = "whole"  # The only part of a data set that is not divided.
OTHER = "other"  # What lies beside the parts of one that is.

_PARTS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "devel"), VALIDATION),
    **dict.fromkeys(("development", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), TEST),
}
# Words that say what a folder is, and not which class it holds.
_CONTAINERS = (
    *("set", "sets", "data", "dataset", "split", "images", "imgs", "img", "jpg", "jpeg"),
    *("jpegimages", "png", "photos", "pictures", "pics", "files", "samples", "lmdb", "list"),
)
# The two sides of a search, which share their classes.
_SIDES = (
    *("gallery", "enrol", "enroll", "enrolment", "enrollment", "enrolled", "reference"),
    *("references", "query", "queries", "probe", "probes"),
)
_GLUED = re.compile(f"({'|'.join(_PARTS)})(?:{'|'.join(_CONTAINERS)})?")


class PartName(NamedTuple):
    """The part that a name stands for, and its other words, such as ``seg`` of ``seg_train``."""

    part: str
    rest: str


@lru_cache(maxsize=4096)
def part_name(name: str) -> PartName | None:
    """Return the part that a name such as ``Train``, ``val2017`` or ``test_set`` stands for."""
    parts, rest = [], []
    for word in words_of(name):
        if match := _GLUED.fullmatch(word):
            parts.append(_PARTS[match[1]])
        elif word not in _CONTAINERS and not word.isdecimal():
            rest.append(word)
    # `train_test` holds both parts, and is neither.
    if not parts or {TRAIN, TEST} <= set(parts):
        return None
    return PartName(parts[0], "_".join(rest))


def part_of(name: str) -> str | None:
    """Return the part that a name stands for, whatever its other words."""
    found = part_name(name)
    return found.part if found else None


def is_part(name: str) -> bool:
    """Return whether a name stands for a part and for nothing else, unlike ``test_tube``."""
    found = part_name(name)
    return found is not None and not found.rest


def is_side(name: str) -> bool:
    """Return whether a folder's name is that of a gallery or of its queries."""
    words = [word for word in words_of(name) if word not in _CONTAINERS]
    return len(words) == 1 and words[0] in _SIDES


def is_container(name: str) -> bool:
    """Return whether a folder's name, such as ``images``, tells nothing of what is in it."""
    words = words_of(name)
    return bool(words) and all(word in _CONTAINERS for word in words)
