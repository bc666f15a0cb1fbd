"""The signals by which terminals and schedulers end a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def handling_stops(handle: Callable[[int], None]) -> Iterator[None]:
    """Call ``handle`` with each such signal's number, for the length of the block.

    A signal other than Ctrl-C and SIGTERM is left alone if the program has a use for it, as
    ``nohup`` has.
    """

    def is_free(number: int) -> bool:
        handler = signal.getsignal(number)
        unused = handler == signal.SIG_DFL or isinstance(handler, _Handler)
        return handler is not None and (unused or number in (signal.SIGINT, signal.SIGTERM))

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = list(filter(is_free, STOP_SIGNALS)) if on_main_thread else []
    previous = {number: signal.signal(number, _Handler(handle)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Handler:
    def __init__(self, handle: Callable[[int], None]) -> None:
        self._handle = handle

    def __call__(self, number: int, _frame: object) -> None:
        self._handle(number)
