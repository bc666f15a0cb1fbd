"""Open any supported data set, and divide it into a training and a test part."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from largemargin.data._arrays import read_cifar, read_digits, read_idx, read_npz
from largemargin.data._folders import read_folder
from largemargin.data._images import is_image_name
from largemargin.data._lists import read_list
from largemargin.data._samples import UNLABELLED, Samples, sorted_classes

_DIGITS = "digits"
_TEST_FRACTION = 0.2
_MOST_HELD_OUT = 10_000
_NOT_LISTS = (".zip", ".tar", ".gz", ".tgz", ".npy", ".bin", ".xlsx", ".xls", ".parquet")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """A data set, ready to train on.

    Attributes:
        train: The training samples. Every class has at least one.
        test: The test samples, labelled with the training classes, or None.
        record: Where the data lies and how it was divided, for the run folder.
    """

    train: Samples
    test: Samples | None
    record: dict[str, Any]


def load_splits(
    data: str | Path,
    *,
    test_data: str | Path | None = None,
    test_fraction: float | None = None,
    split_seed: int = 0,
) -> Splits:
    """Open a data set, with its own test part or else a stratified one.

    Args:
        data: ``"digits"``, a folder of class folders, IDX files or CIFAR batches, a list or CSV
            file, or an ``.npz``.
        test_data: Another data set to test on.
        test_fraction: The share to hold out if there is no test part. The default is a fifth,
            and at most 10,000 samples.
        split_seed: Chooses the samples to hold out.
    """
    train, test = _read_parts(data)
    record: dict[str, Any] = {
        "path": _locate(data),
        "test_path": None if test_data is None else _locate(test_data),
        "fingerprint": train.fingerprint(),
        "test_fraction": None,
        "split_seed": split_seed,
    }
    if test_data is not None:
        test = load_samples(test_data)[0]
    if not train.class_names:
        raise ValueError(
            f"{data} has no labels. Put each class's images in a subfolder, "
            "or list the labels beside the paths."
        )
    if test is None or not test.class_names:
        if test is not None:
            _log.warning("The test part has no labels, so training samples are held out instead.")
        if test_fraction is None:
            test_fraction = min(_TEST_FRACTION, _MOST_HELD_OUT / len(train))
        record["test_fraction"] = test_fraction
        train, test = _hold_out(train, test_fraction, split_seed)
    elif test_fraction is not None:
        raise ValueError(f"test_fraction does not apply, as there is a test part for {data}")

    classes = sorted_classes([train.class_names[i] for i in np.unique(train.labels) if i >= 0])
    if len(classes) < 2:
        raise ValueError(f"training needs at least 2 classes, but {data} has {classes}")
    train = train.relabelled(classes).without_unlabelled("Not training on samples without a class")
    test = test.relabelled(classes).without_unlabelled(
        "Not testing on samples of no training class"
    )
    return Splits(train, test if len(test) else None, record)


def load_samples(
    data: str | Path, split: str = "auto", trained_on: dict[str, Any] | None = None
) -> tuple[Samples, str]:
    """Open a data set, a folder of unlabelled images or one image, to run a model on.

    Args:
        data: As for :func:`load_splits`, or an image file.
        split: ``"train"``, ``"test"``, ``"all"``, or ``"auto"``: the test part if there is one.
        trained_on: A run's :attr:`Splits.record`. If ``data`` is that data set, its test part
            is the one that the run held out.

    Returns:
        The samples, and the name of the split that they are.
    """
    if split not in ("auto", "train", "test", "all"):
        raise ValueError(f"split must be auto, train, test or all, got {split!r}")
    train, test = _read_parts(data)
    if split == "all":
        return (train if test is None else _joined(train, test)), split
    if trained_on and trained_on["fingerprint"] == train.fingerprint():
        if trained_on["test_fraction"]:
            train, test = _hold_out(train, trained_on["test_fraction"], trained_on["split_seed"])
        if split == "auto" and not test:
            split = "train"
    elif trained_on and trained_on["path"] == _locate(data) and test is None:
        _log.warning("%s has changed since training, and includes training samples.", data)
    if split == "train":
        return train, split
    if test:
        return test, "test"
    if split == "test":
        raise ValueError(f"{data} has no test part, and the run held none of it out")
    return train, "all"


def _read_parts(data: str | Path) -> tuple[Samples, Samples | None]:
    path = Path(data)
    if data == _DIGITS:
        if path.exists():
            _log.warning("Using scikit-learn's digits. For the folder, write ./digits.")
        return read_digits()
    if path.is_dir():
        parts = read_idx(path) or read_cifar(path) or read_folder(path)
    elif not path.exists():
        raise FileNotFoundError(f"no such file or folder: {data}")
    elif path.suffix.lower() == ".npz":
        parts = read_npz(path)
    elif is_image_name(path.name):
        parts = Samples.from_arrays(np.array([str(path)], dtype=object), names=[str(path)]), None
    elif path.suffix.lower() in _NOT_LISTS or path.name.endswith("ubyte"):
        raise ValueError(
            f"cannot read {data}. Give a folder (of class folders, IDX files or CIFAR batches), "
            "a list or CSV file, or an .npz."
        )
    else:
        parts = read_list(path)
    if not parts[0]:
        raise ValueError(f"{data} holds no samples")
    return parts


def _locate(data: str | Path) -> str:
    return _DIGITS if data == _DIGITS else str(Path(data).resolve())


def _hold_out(samples: Samples, fraction: float, seed: int) -> tuple[Samples, Samples]:
    """Take the same share of every class, but never a class's last sample."""
    if not 0 <= fraction < 1:
        raise ValueError(f"test_fraction must be at least 0 and below 1, got {fraction}")
    # RandomState's stream is frozen, so every NumPy version finds a run's split again.
    shuffled = np.random.RandomState(seed).permutation(len(samples))
    by_class = shuffled[np.argsort(samples.labels[shuffled], kind="stable")]
    labels = samples.labels[by_class]
    # Evenly spaced picks along the classes round each class's share up or down without bias.
    picked = np.diff(np.floor(np.arange(len(samples) + 1) * fraction + 0.5)) > 0
    held = np.zeros(len(samples), dtype=bool)
    spare = np.bincount(labels[~picked] + 1, minlength=len(samples.class_names) + 1) > 0
    held[by_class] = picked & spare[labels + 1] & (labels != UNLABELLED)
    return samples.select(~held), samples.select(held)


def _joined(train: Samples, test: Samples) -> Samples:
    names = np.concatenate([train.names, test.names]) if train.on_disk else None
    labels = np.concatenate([train.label_names, test.label_names]).astype(str)
    return Samples.from_arrays(np.concatenate([train.inputs, test.inputs]), labels, names)
