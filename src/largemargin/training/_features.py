"""A pretrained trunk's features, computed once for each picture and kept between runs."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from largemargin._progress import progress
from largemargin.data import Samples, load_batches, ordered_rows
from largemargin.models import PretrainedModel, weights_digest
from largemargin.training._processes import rank, world_size

_CACHE_BYTES = 2**31
_BUSY_SECONDS = 30

_log = logging.getLogger(__name__)


def trunk_features(
    model: PretrainedModel,
    samples: Samples,
    precision: str = "float32",
    *,
    view: Callable[[Tensor], Tensor] | None = None,
    keep: bool = True,
    together: bool = False,
    workers: int | None = None,
) -> Tensor:
    """Return ``(N, width)`` features, on the CPU.

    Args:
        model: Its trunk's weights are a part of each picture's key in the cache.
        samples: Images.
        precision: What the trunk computes in.
        view: Changes each batch of images first.
        keep: Whether to add to the cache.
        together: Whether all processes make this call, and so can share the work.
        workers: As for `load_batches`.
    """
    device, image_format = model.head.weight.device, samples.levelled(model.image_format)
    dtype = getattr(torch, precision)
    rows = ordered_rows(len(samples), image_format)
    rows = rows[rank() :: world_size()] if together else rows
    context = (precision, model.architecture)
    trunk = weights_digest(model.preprocess, model.trunk, context=context).encode()
    features = torch.zeros(len(samples), model.width)
    with _opened(keep) as cache, progress("Features", sum(map(len, rows))) as bar:
        batches = load_batches(samples, image_format, rows, workers)
        for batch_rows, (images, _) in zip(rows, batches, strict=True):
            images = (view(images) if view else images).contiguous()
            keys = [hashlib.sha256(trunk + image.numpy().tobytes()).digest() for image in images]
            found = cache.read(keys, 4 * model.width)
            if missing := [row for row, key in enumerate(keys) if key not in found]:
                full = dtype == torch.float32
                with torch.no_grad(), nullcontext() if full else torch.autocast(device.type, dtype):
                    new = model.features(images[missing].to(device)).float().cpu()
                if not new.isfinite().all():
                    raise ValueError(f"the backbone's features are not finite in {precision}")
                made = {keys[r]: v.numpy().tobytes() for r, v in zip(missing, new, strict=True)}
                found |= made
                if keep:
                    cache.write(made)
            content = bytearray().join(found[key] for key in keys)
            features[batch_rows] = torch.frombuffer(content, dtype=torch.float32).view(
                len(keys), -1
            )
            bar.update(len(keys))
    if together and world_size() > 1:
        torch.distributed.all_reduce(features := features.to(device))
    return features.cpu()


class _Cache:
    """One SQLite table, which drops its oldest rows. If it fails, the work goes on without it."""

    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        self.file = Path(os.environ.get("LARGEMARGIN_CACHE") or home / "largemargin", "features.db")
        self._database: sqlite3.Connection | None = None

    def open(self) -> None:
        with self._optional():
            self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.file, timeout=_BUSY_SECONDS)
            self._database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, value)")

    def read(self, keys: list[bytes], size: int) -> dict[bytes, bytes]:
        with self._optional():
            if self._database:
                marks = ",".join("?" * len(keys))
                query = f"SELECT * FROM features WHERE key IN ({marks}) AND length(value) = ?"
                return dict(self._database.execute(query, (*keys, size)))
        return {}

    def write(self, values: dict[bytes, bytes]) -> None:
        if not self._database:
            return
        most = _CACHE_BYTES // len(next(iter(values.values())))
        with self._optional(), self._database as database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", values.items())
            newest = "SELECT max(rowid) FROM features"
            database.execute(f"DELETE FROM features WHERE rowid <= ({newest}) - ?", (most,))

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            _log.warning("Not using the cache of features, %s: %s.", self.file, error)
            self.close()


@contextmanager
def _opened(create: bool) -> Iterator[_Cache]:
    with closing(_Cache()) as cache:
        if create or os.path.isfile(cache.file):  # noqa: PTH113  It never raises.
            cache.open()
        yield cache
