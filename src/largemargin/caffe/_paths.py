"""Finds the files that a solver and its nets name by relative paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class SearchPath:
    """The absolute folders that a relative path may start from, in the order they are tried."""

    folders: tuple[Path, ...]

    @classmethod
    def of(cls, solver: Path, net: str) -> Self:
        """Return the working folder, as in Caffe, and then the solver's.

        A solver in ``root/examples`` that names the net ``examples/net.prototxt`` was written to
        be run from ``root``, so that folder comes last.
        """
        folder = solver.parent.resolve()
        above = () if Path(net).is_absolute() else folder.parents
        roots = [root for root in above if (root / net).is_relative_to(folder)]
        return cls(tuple(dict.fromkeys((Path.cwd(), folder, *roots[:1]))))

    def start_of(self, name: str) -> Path:
        """Return the first folder from which ``name`` exists."""
        if not name:
            raise ValueError("its source is not given.")
        for folder in self.folders:
            if (folder / name).exists():
                return folder
        tried = "" if Path(name).is_absolute() else f" in {' or '.join(map(str, self.folders))}"
        raise ValueError(f"there is no {name}{tried}.")

    def find(self, name: str) -> Path:
        """Return the absolute path that ``name`` stands for."""
        return (self.start_of(name) / name).resolve()
