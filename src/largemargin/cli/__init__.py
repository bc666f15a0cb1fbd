"""The ``largemargin`` command."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from largemargin._signals import handling_stops
from largemargin.cli._parser import build_parser

__all__ = ["main"]

_FAILED = 1
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A mistake is one line on standard error.

    Args:
        argv: The arguments after the program's name; by default the process's own.
    """
    options = vars(build_parser().parse_args(argv))
    try:
        with _messages_on_stderr(), handling_stops(_interrupt):
            # Imported after parsing, so that --help does not wait for torch.
            from largemargin.cli._commands import COMMANDS

            COMMANDS[options.pop("command")](**options)
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted: {interrupt}" if interrupt.args else "Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        if os.environ.get("LARGEMARGIN_TRACEBACK"):
            raise
        message = " ".join(line.strip() for line in str(error).splitlines()) or repr(error)
        print(f"largemargin: error: {message}", file=sys.stderr)
        return _FAILED
    return 0


def _interrupt(_signal: int) -> None:
    """Unwind as after Ctrl-C, so that no temporary file or lock stays behind."""
    raise KeyboardInterrupt


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("largemargin"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
