"""Class names: their order, and which spellings mean one class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from largemargin.data._parts import is_container

_INVISIBLE = re.compile("[\\x00\\u00ad\\u200b\\u200e\\u200f\\u2060]")


def sorted_classes(names: Iterable[str]) -> list[str]:
    """Return the distinct non-empty names, with numbers in numeric order: 2 before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split("([0-9]+)", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(set(names) - {""}, key=key)


def refuse_near_twins(labels: Iterable[str]) -> None:
    """Refuse 'Cat' beside 'cat', or '1.0' beside '1'."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        if (twin := seen.setdefault(_key(label), label)) != label:
            raise ValueError(
                f"the labels {twin!r} and {label!r} look like one class. "
                "Spell them alike, or rename one."
            )


def respelled(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return each name as ``known`` spells it, where it can mean only one of those."""
    exact = set(known)
    if exact.issuperset(names):
        return list(names)
    spellings = defaultdict(list)
    for name in known:
        spellings[_loose_key(name)].append(name)
    found = ([name] if name in exact else spellings.get(_loose_key(name), []) for name in names)
    return [one[0] if len(one) == 1 else name for name, one in zip(names, found, strict=True)]


def _key(label: str) -> str:
    if len(label) > 1:  # Full-width letters, invisible marks and a closing period.
        label = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label))
        label = re.sub(r"(?<=\w\w)\.$", "", label)
    key = re.sub(r"^(\d+)\.0+$", r"\1", " ".join(label.split()))
    key = str(int(key)) if key.isdecimal() and not key.isascii() else key
    # Single letters do differ by case, as in letter_A and letter_a.
    return re.sub(r"[^\W\d_]{2,}", lambda word: word[0].casefold(), key)


def _loose_key(label: str) -> str:
    """Also overlook what changes between a folder and a table: `007` and `7`, `a_b` and `a b`."""
    folders = [name for name in label.split("/") if not is_container(name)] or [label]
    key = _key(re.sub(r"(?<=\w)[_-](?=\w)", " ", "/".join(folders)))
    return key.lstrip("0") or "0" if key.isdecimal() else key
