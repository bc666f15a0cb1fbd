"""Progress bars for work that may take long."""

import os
import sys

from tqdm import tqdm


def progress(
    what: str, total: int | None, unit: str = "sample", *, initial: int = 0, delay: float = 2
) -> tqdm:
    """Return a bar on standard error, which appears only if the work lasts ``delay`` seconds."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=what,
        total=total,
        unit=unit,
        initial=initial,
        delay=delay,
        leave=not delay,
        disable=sys.stderr is None or os.environ.get("RANK", "0") != "0",
        mininterval=0.2 if terminal else 5,  # A log file keeps every update.
    )
