"""Small helpers for names and messages."""

import re
import unicodedata
from collections.abc import Sequence


def composed(name: str) -> str:
    """Spell accents one way, as macOS's file names and typed text differ."""
    return unicodedata.normalize("NFC", name)


def words_of(name: str) -> list[str]:
    """Return the lower-case words and numbers of a name such as ``segTrain_2017``."""
    name = unicodedata.normalize("NFKC", name)
    return re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def some_of(items: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """Return the first few items for a message, and how many are left out."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
