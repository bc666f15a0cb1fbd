"""What a run remembers of its data: enough to know every sample again, wherever it lies."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from largemargin.data._decoding import stored_digests
from largemargin.data._format_1 import is_format_1, parts_of_run
from largemargin.data._images import ImageFormat
from largemargin.data._samples import Samples, checked_alike
from largemargin.data._sources import locate
from largemargin.data._text import some_of

Record = dict[str, Any]

_log = logging.getLogger(__name__)


def describe_samples(
    train: Samples, test: Samples | None, image_format: ImageFormat | None
) -> Record:
    """Return the entries of a run's record by which its samples are known.

    They cost nothing more if the samples have been `Samples.checked` in ``image_format``.
    """
    parts = {"train": train, "test": test or train.select(np.arange(0))}
    record: Record = {"read_as": image_format}
    labels, contents = hashlib.sha256(), hashlib.sha256()
    for part, samples in parts.items():
        digests = record[f"{part}_digests"] = samples.digests(image_format)
        labels.update("\0".join([*samples.label_names, ""]).encode(errors="surrogateescape"))
        contents.update(digests[:, 0].tobytes() + b"\0")
    record["fingerprint"], record["labels"] = contents.hexdigest()[:32], labels.hexdigest()[:32]
    return record


def find_change(record: Record, train: Samples, test: Samples | None) -> str | None:
    """Say how samples differ from those that `describe_samples` recorded, if they do."""
    now = describe_samples(train, test, record["read_as"])
    if "train_digests" not in record:
        if now["fingerprint"] != record["fingerprint"]:
            return "its samples have changed"
    else:
        for part, name, samples in (("train", "training", train), ("test", "test", test)):
            old, new = record[f"{part}_digests"], now[f"{part}_digests"]
            if len(old) != len(new):
                return f"it has {len(new):,} {name} samples, not {len(old):,}"
            if samples and (changed := (old != new).all(axis=1)).any():
                names = [str(name) for name in samples.names[changed]]
                return f"{name} samples have changed or changed places: {some_of(names)}"
    return "labels have changed" if now["labels"] != record["labels"] else None


def among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which samples are also among others, given the `Samples.digests` of both."""
    return np.isin(digests[:, 0], others[:, 0]) | np.isin(digests[:, 1], others[:, 1])


def seen_digests(record: Record) -> np.ndarray:
    """Return the digests of all that a run was trained on, and the runs that it went on from."""
    parts = (record[name] for name in ("train_digests", "earlier_digests") if name in record)
    return np.concatenate(list(parts))


def trained_rows(samples: Samples, record: Record | None) -> np.ndarray:
    """Return a mask of the samples that a run was trained on, by its `RunFolder.data`."""
    record = with_digests(record)
    return untrained(samples, record)[1] if record else np.zeros(len(samples), dtype=bool)


def untrained(samples: Samples, record: Record) -> tuple[Samples, np.ndarray]:
    """Return the samples that a run was not trained on, and a mask of the others."""
    known = seen_digests(record)
    trained = np.zeros(len(samples), dtype=bool)
    # Exact copies are found without decoding, which is worth a try only if a probe finds some.
    probe = samples.inputs[:: max(1, len(samples) // 64)]
    if np.isin(stored_digests(probe), known[:, 0]).any():
        trained = np.isin(stored_digests(samples.inputs), known[:, 0])
    rest = samples.select(~trained) if trained.any() else samples
    (others,), image_format = checked_alike([rest], record["read_as"])
    copies = among(others.digests(image_format), known)
    trained[~trained] = copies
    return others.select(~copies) if copies.any() else others, trained


def with_digests(record: Record | None, given: str | Path | None = None) -> Record | None:
    """Return a record that has its training samples' digests, or None if they cannot be had.

    Format version 1 has none, so they are taken from the ``given`` data or else the run's own.
    """
    if record is None or "train_digests" in record:
        return record
    own = record["path"]
    for data in dict.fromkeys(filter(None, (given, own))) if is_format_1(record) else ():
        with suppress(ValueError, OSError):
            if parts := parts_of_run(data, record):
                digests = stored_digests(parts[0].inputs)
                return {**record, "train_digests": digests[:, None].repeat(2, 1)}
    if given is not None and locate(given) == own:
        raise ValueError(
            f"the run does not record which samples of {own} it was trained on, and they can no "
            "longer be told. To use them all, choose the split 'all'."
        )
    _log.warning("The run does not record its samples, so any that it trained on stay in.")
    return None
