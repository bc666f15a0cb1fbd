"""Divide a data set into a training and a test part that share no sample."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from largemargin.data._classes import refuse_near_twins
from largemargin.data._contents import Contents
from largemargin.data._format_1 import is_format_1, parts_of_run
from largemargin.data._holding_out import hold_out
from largemargin.data._images import ImageFormat
from largemargin.data._parts import OTHER, TEST, VALIDATION
from largemargin.data._records import (
    among,
    describe_samples,
    find_change,
    seen_digests,
    untrained,
    with_digests,
)
from largemargin.data._samples import UNLABELLED, Samples, checked_alike
from largemargin.data._sources import locate, open_data
from largemargin.data._text import some_of

_TEST_FRACTION = 0.2
_MOST_HELD_OUT = 10_000
_SIDE_COMPARED = 64

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """A data set, ready to train on.

    Attributes:
        train: The training samples. Every class has at least one.
        test: The test samples, labelled with the training classes, or None.
        record: Where the data lies, how it was divided, and its samples' digests, for the run
            folder.
    """

    train: Samples
    test: Samples | None
    record: dict[str, Any]

    @property
    def image_format(self) -> ImageFormat | None:
        """The format that the images were checked in, with the data set's bit depth."""
        return self.record["read_as"]


def load_splits(
    data: str | Path,
    *,
    test_data: str | Path | None = None,
    test_fraction: float | None = None,
    split_seed: int = 0,
    choose_format: Callable[[Samples], ImageFormat | None] | None = None,
    earlier: dict[str, Any] | None = None,
) -> Splits:
    """Open a data set, with its own test part or else a stratified one.

    Every sample is decoded once, and no copy of a training sample is left in the test part.

    Args:
        data: ``"digits"``, a folder of class folders, IDX files, CIFAR batches or an LMDB, a list
            or CSV file, or an ``.npz``.
        test_data: Another data set to test on.
        test_fraction: The share to hold out if there is no test part. The default is a fifth,
            and at most 10,000 samples.
        split_seed: Chooses the samples to hold out.
        choose_format: Given the samples, returns the format that the model will read them in, so
            that none is decoded twice. The default is their own, at most 64 pixels a side.
        earlier: The `RunFolder.data` of a run to go on from. Nothing that it was trained on is
            tested on.
    """
    if test_fraction is not None and not 0 <= test_fraction < 1:
        raise ValueError(f"test_fraction must be at least 0 and below 1, got {test_fraction}")
    train, test, origin = _labelled_parts(data, test_data, test_fraction)
    if test is not None and test_fraction is not None:
        raise ValueError(f"test_fraction does not apply, as there is a test part for {data}")
    image_format = (choose_format or _compared_format)(train)
    (train, *tests), image_format = checked_alike([train, *filter(None, [test])], image_format)
    digests = train.digests(image_format)
    _report_copies(train, digests[:, 1])
    earlier = with_digests(earlier)
    inherited = {"earlier_digests": seen_digests(earlier)} if earlier else {}
    if test is None:
        if test_fraction is None:
            test_fraction = min(_TEST_FRACTION, _MOST_HELD_OUT / len(train))
        held = _held_out(train, image_format, test_fraction, split_seed, inherited)
        train, tests = train.select(~held), [train.select(held)]
    test = _without_copies(tests[0], train, image_format, inherited) if tests else None
    record = {
        "path": locate(data),
        "test_path": None if test_data is None else locate(test_data),
        "test_fraction": test_fraction,
        "split_seed": split_seed,
        **describe_samples(train, test, image_format),
        **inherited,
    }
    return _announced(Splits(train, test, record), origin)


def reload_splits(
    record: dict[str, Any], data: str | Path | None = None, test_data: str | Path | None = None
) -> Splits:
    """Open the parts that a run was started on, and refuse them if any sample has changed.

    Args:
        record: The run's `RunFolder.data`.
        data: Where the data set lies now, if it has moved.
        test_data: Likewise.
    """
    data, test_data = data or record["path"], test_data or record["test_path"]
    change: str | None = None
    if is_format_1(record):
        splits = _reload_format_1(record, data, test_data)
    else:
        image_format, fraction = record["read_as"], record["test_fraction"]
        train, test, origin = _labelled_parts(data, test_data, fraction)
        splits, change = None, "it is divided in another way"
        if (test is None) == (fraction is not None):
            train = train.checked(image_format)
            if test is None:
                held = _held_out(train, image_format, fraction, record["split_seed"], record)
                train, test = train.select(~held), train.select(held)
            test = _without_copies(test.checked(image_format), train, image_format, record)
            if not (change := find_change(record, train, test)):
                splits = _announced(Splits(train, test, record), origin)
    if splits is None:
        given = f"{data} with {test_data}" if test_data else data
        raise ValueError(
            f"{given} is not the data that the run was started on{f': {change}' if change else ''}"
        )
    return splits


def load_samples(
    data: str | Path, split: str = "auto", trained_on: dict[str, Any] | None = None
) -> tuple[Samples, str]:
    """Open a data set, a folder of unlabelled images or one image, to run a model on.

    Args:
        data: As for `load_splits`, or an image file.
        split: ``"train"``, ``"test"``, ``"all"``, or ``"auto"``: the test part if there is one.
        trained_on: A run's `Splits.record`. The samples that it was trained on are then left
            out of ``"test"`` and ``"auto"``, whatever their names are now.

    Returns:
        The samples, and the name of the split that they are. ``"auto"`` gives ``"train"`` only if
        the run was trained on them all.
    """
    if split not in ("auto", "train", "test", "all"):
        raise ValueError(f"split must be auto, train, test or all, got {split!r}")
    contents = open_data(data)
    if split == "all":
        return contents.everything(), split
    if trained_on and (trained_on["test_path"] or trained_on.get("test_fraction") is not None):
        contents = contents.without_implied_parts()
    first, second = contents.roles()
    train, test = contents.parts[first], contents.parts[second] if second else None
    if first in (TEST, VALIDATION) and not test and split == "test":
        test = train
    if trained_on and is_format_1(trained_on):
        with suppress(ValueError):
            train, test = parts_of_run(data, trained_on) or (train, test)
    if record := with_digests(trained_on, data):
        if split != "train" and test and test.class_names:
            rest, trained = untrained(test, record)
            if rest or split == "test":
                return _leaving_out(rest, trained, data), "test"
            return test, "train"
        rest, trained = untrained(train, record)
        if trained.any() and (split == "train" or not (rest or split == "test")):
            return train.select(trained), "train"
        if trained.any() and (rest or not test):
            return _leaving_out(rest, trained, data), "test"
        train = train if trained.any() else rest
    if split == "train":
        return train, split
    if test and (split == "test" or test.class_names or not train.class_names):
        return test, "test"
    if split == "test":
        raise ValueError(f"{data} has no test part, and the run held none of it out")
    return train, "all"


def _labelled_parts(
    data: str | Path, test_data: str | Path | None, test_fraction: float | None
) -> tuple[Samples, Samples | None, str]:
    """Return the samples to train on, any to test on, and where those come from."""
    contents = open_data(data)
    if test_data is not None or test_fraction is not None:
        contents = contents.without_implied_parts()
    first, second = contents.roles()
    train, test = contents.parts[first], contents.parts[second] if second else None
    origin = f"its {second} part"
    if not train.class_names:
        raise ValueError(
            f"{data} has no labels. Put each class's images in a subfolder, "
            "or list the labels beside the paths."
        )
    if test_data is not None:
        test, second, origin = _test_samples(test_data), None, str(test_data)
    _report_unused(contents, (first, second))
    if test is not None and not test.class_names:
        _log.warning("The test part has no labels, so training samples are held out instead.")
        test = None
    train, test = _in_training_classes(train, test, data)
    if train.on_disk:
        refuse_near_twins(train.class_names)
    return train, test, "held out" if test is None else origin


def _test_samples(test_data: str | Path) -> Samples:
    contents = open_data(test_data).without_implied_parts()
    first, second = contents.roles()
    return contents.parts[second or first]


def _in_training_classes(
    train: Samples, test: Samples | None, data: str | Path
) -> tuple[Samples, Samples | None]:
    train = train.without_unlabelled("Not training on samples without a class")
    train = train.without_empty_classes()
    classes = train.class_names
    if len(classes) < 2:
        raise ValueError(f"training needs at least 2 classes, but {data} has {classes}")
    if test is not None:
        test = test.relabelled(classes)
        test = test.without(
            test.labels == UNLABELLED, "Not testing on samples of no training class"
        )
    return train, test


def _reload_format_1(
    record: dict[str, Any], data: str | Path, test_data: str | Path | None
) -> Splits | None:
    if (parts := parts_of_run(data, record)) is None:
        return None
    test = parts[1]
    if test_data is not None and record["test_fraction"] is None:
        test = _test_samples(test_data)
    train, test = _in_training_classes(parts[0], test, data)
    image_format = record["read_as"]
    train = train.checked(image_format)
    test = _without_copies(test.checked(image_format), train, image_format, {}) if test else None
    return _announced(Splits(train, test, record), "as before")


def _compared_format(samples: Samples) -> ImageFormat | None:
    natural = samples.natural_format()
    if natural is None or not samples.on_disk:
        return natural
    factor = min(1, _SIDE_COMPARED / max(natural.height, natural.width))
    height, width = (max(1, round(side * factor)) for side in natural.shape[1:])
    return replace(natural, height=height, width=width)


def _held_out(
    samples: Samples,
    image_format: ImageFormat | None,
    fraction: float,
    seed: int,
    record: dict[str, Any],
) -> np.ndarray:
    """Return a mask of test samples, none of which an earlier run was trained on."""
    digests = samples.digests(image_format)
    held = hold_out(samples, digests[:, 1], fraction, seed)
    if "earlier_digests" not in record:
        return held
    # Each class keeps its share, from among the samples that are still fresh.
    fresh = ~among(digests, record["earlier_digests"])
    order = np.lexsort((digests[:, 1], ~held, ~fresh, samples.labels))
    labels = samples.labels[order]
    place = np.arange(len(order)) - labels.searchsorted(labels)
    chosen = order[fresh[order] & (place < np.bincount(samples.labels, held)[labels])]
    contents, counts = np.unique(digests[:, 1], return_counts=True)
    return np.isin(digests[:, 1], np.intersect1d(digests[chosen, 1], contents[counts == 1]))


def _without_copies(
    test: Samples, train: Samples, image_format: ImageFormat | None, record: dict[str, Any]
) -> Samples | None:
    copies = among(test.digests(image_format), train.digests(image_format))
    test = test.without(copies, "Not testing on samples that are also in the training part")
    if "earlier_digests" in record:
        seen = among(test.digests(image_format), record["earlier_digests"])
        test = test.without(seen, "Not testing on samples that the earlier run was trained on")
    return test or None


def _leaving_out(rest: Samples, trained: np.ndarray, data: str | Path) -> Samples:
    if not rest:
        raise ValueError(f"{data} has no test part: the run was trained on all of it")
    if trained.any():
        _log.info("Leaving out %s samples that the run was trained on.", f"{trained.sum():,}")
    return rest


def _report_unused(contents: Contents, used: tuple[str | None, ...]) -> None:
    for part, samples in contents.parts.items():
        if part not in used:
            what = "what lies outside the parts" if part == OTHER else f"the {part} part"
            names = f": {some_of(list(samples.names))}" if samples.on_disk else ""
            _log.warning("Not using %s (%s samples)%s.", what, f"{len(samples):,}", names)


def _report_copies(samples: Samples, contents: np.ndarray) -> None:
    _, firsts, groups = np.unique(contents, return_index=True, return_inverse=True)
    originals = firsts[groups]
    relabelled = samples.labels != samples.labels[originals]
    copies = (originals != np.arange(len(samples))) & ~relabelled
    for what, rows in (
        ("with another label", relabelled),
        ("that stay with their original", copies),
    ):
        names = [
            f"{samples.names[r]} (of {samples.names[originals[r]]})" for r in rows.nonzero()[0]
        ]
        if names:
            _log.warning("There are copies %s: %s.", what, some_of(names))


def _announced(splits: Splits, origin: str) -> Splits:
    train, image_format = splits.train, splits.image_format
    sizes = np.bincount(train.labels)
    shape = " x ".join(map(str, image_format.shape if image_format else train.inputs.shape[1:]))
    levels = image_format and image_format.levels
    _log.info(
        "%s training and %s test samples (%s) of %s%s, in %s classes of %s: %s.",
        *(f"{len(train):,}", f"{len(splits.test or ()):,}", origin, shape),
        f" with values from {levels[0]:g} to {levels[1]:g}" if levels else "",
        f"{len(sizes):,}",
        " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()})),
        some_of(train.class_names, most=5),
    )
    return splits
