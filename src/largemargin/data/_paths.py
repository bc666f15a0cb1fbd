"""Finding the files that a table names, however it spells their paths."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from largemargin.data._text import composed


class FileFinder:
    """Looks files up in listings of their folders, which it reads once.

    Lists made on Windows or macOS may differ from the files in letter case and in accents.
    """

    def __init__(self) -> None:
        self._folders: dict[str, str | None] = {}
        self._listings: dict[str, tuple[set[str], dict[str, str | None]]] = {}

    def find(self, start: Path, name: str) -> str | None:
        """Return the path of the file ``name`` below ``start``, as it is really spelled."""
        folder, file = os.path.split(os.path.join(start, name))  # noqa: PTH118  Many times faster.
        real = self._folder(folder)
        found = None if real is None else self._entry(real, file)
        return None if found is None else found.removeprefix(f".{os.sep}")

    def _folder(self, folder: str) -> str | None:
        if folder not in self._folders:
            path = Path(folder)
            if os.path.isdir(path):  # noqa: PTH112  Path's raises if the name is too long.
                self._folders[folder] = str(path)
            else:
                above = None if path.parent == path else self._folder(str(path.parent))
                self._folders[folder] = above and self._entry(above, path.name)
        return self._folders[folder]

    def _entry(self, folder: str, name: str) -> str | None:
        if folder not in self._listings:
            entries = os.listdir(folder) if Path(folder).is_dir() else []  # noqa: PTH208
            self._listings[folder] = set(entries), {}
        exact, loose = self._listings[folder]
        if name not in exact and not loose:
            for entry in exact:
                loose[_folded(entry)] = None if _folded(entry) in loose else entry
        found = name if name in exact else loose.get(_folded(name))
        return found and folder.rstrip(os.sep) + os.sep + found


class PathIndex:
    """Finds samples by a path that may start in another folder than their own names do."""

    def __init__(self, paths: Iterable[object]) -> None:
        self._paths = [_steps(str(path)) for path in paths]
        self._by_file = defaultdict(list)
        self._by_folder_and_file = defaultdict(list)
        for position, steps in enumerate(self._paths):
            self._by_file[steps[-1:]].append(position)
            self._by_folder_and_file[steps[-2:]].append(position)

    def matches(self, path: str) -> Sequence[int]:
        """Return the positions of the paths that end as this one does, the longest match alone."""
        steps = _steps(path)
        near = self._by_folder_and_file.get(steps[-2:], []) if len(steps) > 1 else []
        near = near or self._by_folder_and_file.get(steps[-1:], [])
        if not near and len(steps) == 1:
            near = self._by_file.get(steps, [])
        found = [i for i in near if _ends_alike(self._paths[i], steps)]
        longest = max((min(len(self._paths[i]), len(steps)) for i in found), default=0)
        found = [i for i in found if min(len(self._paths[i]), len(steps)) == longest]
        return [i for i in found if self._paths[i] == steps] or found


def _ends_alike(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    shared = min(len(first), len(second))
    return first[-shared:] == second[-shared:]


def _steps(path: str) -> tuple[str, ...]:
    steps = _folded(path).replace("\\", "/").split("/")
    return tuple(step for step in steps if step not in ("", ".", ".."))


def _folded(name: str) -> str:
    return composed(name).casefold()
