"""Importing what only an optional extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a missing module inside the block into an error that gives the install line."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the {extra} extra ({error.name} is missing). "
            f'In your clone of largemargin, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
