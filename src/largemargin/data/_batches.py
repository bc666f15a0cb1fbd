"""Batches in an order that depends only on the seed and the step, so that a run can resume."""

import atexit
import multiprocessing.util  # noqa: F401  Its exit handler must be registered before ours.
import signal
from collections.abc import Generator, Iterable, Iterator
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from largemargin._signals import STOP_SIGNALS
from largemargin.data._images import ImageFormat
from largemargin.data._samples import Samples

_VALUES_A_BATCH = 2**21
_ROWS_A_BATCH = 256
_RUNNING: WeakSet[Generator] = WeakSet()


def shuffled_rows(count: int, batch_size: int, seed: int, first_step: int) -> Iterator[np.ndarray]:
    """Yield each step's rows without end. An epoch's last, short batch is left out."""
    batches = count // batch_size
    epoch, skipped = divmod(first_step, batches)
    while True:
        order = np.random.RandomState([seed, epoch]).permutation(count)
        yield from order[: batches * batch_size].reshape(batches, batch_size)[skipped:]
        epoch, skipped = epoch + 1, 0


def ordered_rows(count: int, image_format: ImageFormat | None) -> list[np.ndarray]:
    """Return all rows in order, in batches small enough for any backbone's activations."""
    values = int(np.prod(image_format.shape)) if image_format else 1
    size = min(max(_VALUES_A_BATCH // values, 1), _ROWS_A_BATCH)
    return np.split(np.arange(count), range(size, count, size))


def load_batches(
    samples: Samples,
    image_format: ImageFormat | None,
    rows: Iterable[np.ndarray],
    workers: int | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the inputs and labels of each array of rows.

    ``workers`` processes decode the files; by default none for samples that are in memory.
    """
    if workers is None:
        workers = min(torch.get_num_threads() - 1, 8) if samples.streams(image_format) else 0
    reader = _BatchReader(samples, image_format)
    if not workers:
        return (_unpacked(reader[batch]) for batch in rows)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=rows,
        num_workers=workers,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # Or the loader would draw from the run's random stream.
    )
    batches = _from_workers(loader)
    _RUNNING.add(batches)
    return batches


def _from_workers(loader: DataLoader) -> Generator[tuple[Tensor, Tensor], None, None]:
    # Workers inherit the mask, which shields them until they can ignore the signals themselves.
    mask = getattr(signal, "pthread_sigmask", None)
    previous = mask and mask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        batches = iter(loader)
    finally:
        if mask:
            mask(signal.SIG_SETMASK, previous)
    try:
        yield from map(_unpacked, batches)
    finally:
        del batches  # This ends the workers, even while a traceback holds on to the frame.


def _unpacked(batch: tuple[Tensor, Tensor] | str) -> tuple[Tensor, Tensor]:
    if isinstance(batch, str):
        raise ValueError(batch)
    return batch[0], batch[1]


class _BatchReader(Dataset[tuple[Tensor, Tensor] | str]):
    def __init__(self, samples: Samples, image_format: ImageFormat | None) -> None:
        self.samples, self.image_format = samples, image_format

    def __getitem__(self, rows: np.ndarray) -> tuple[Tensor, Tensor] | str:
        try:
            inputs = self.samples.read(rows, self.image_format)
        except ValueError as error:
            return str(error)  # Raised in a worker, it would arrive wrapped in a traceback.
        return inputs, torch.from_numpy(self.samples.labels[rows])


def _leave_signals_to_parent(_worker: int) -> None:
    """A scheduler signals every process, and the parent needs its workers to finish a step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@atexit.register
def _end_workers() -> None:
    # Or multiprocessing would send them the SIGTERM that they ignore, and wait for ever.
    for batches in list(_RUNNING):
        batches.close()
