"""One writer for a folder. The system frees the lock when its process dies."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".lock"
_BUSY = (errno.EACCES, errno.EAGAIN)
# The system's locks exclude only other processes.
_HELD: set[Path] = set()


@contextmanager
def locked(folder: Path, busy: str) -> Iterator[None]:
    """Be the folder's only writer for the length of the block, and leave no trace of that.

    If it has one already, the error is the folder's name and then ``busy``.
    """
    file = folder.resolve() / LOCK
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = None if file in _HELD else _acquire(file)
    if descriptor is None:
        raise FileExistsError(f"{folder} {busy}")
    _HELD.add(file)
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        os.close(descriptor)
        _HELD.discard(file)
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _acquire(file: Path) -> int | None:
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited by workers, which outlive a killed parent.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _BUSY:  # Any other error means a file system without locks.
            os.close(descriptor)
            return None
    if os.fstat(descriptor).st_nlink == 0:  # The last writer deleted it as it left.
        os.close(descriptor)
        return _acquire(file)
    return descriptor
