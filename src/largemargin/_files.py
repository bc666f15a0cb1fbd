"""Writing files so that a crash leaves the old content or the new, never a part."""

import glob
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which takes ``path``'s place if the block succeeds."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file's name")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, so that a writer's own temporary files go with it.
    with TemporaryDirectory(prefix=f"{PARTIAL}{path.name[:32]}-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.touch()
        mode = stat.S_IMODE(partial.stat().st_mode)
        yield partial
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask.
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def sweep(path: Path) -> None:
    """Delete what a process left that was killed while it was `replacing` ``path``."""
    for leftover in path.parent.glob(f"{PARTIAL}{glob.escape(path.name[:32])}*"):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(
            f"{path} exists. Replace it with --overwrite, or choose another name."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
