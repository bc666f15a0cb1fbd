"""A set of labelled inputs, in memory or on disk."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from largemargin.data._images import ImageFormat, read_image, reformat, typical_format

UNLABELLED = -1
_CACHE_BYTES = 512 * 2**20
_FILES_PROBED = 1000
_FILES_A_TASK = 32
_FILES_WEIGHED = 32

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Samples:
    """Images or feature vectors, with their labels.

    Attributes:
        inputs: ``uint8`` images ``(N, C, H, W)``, ``float32`` features ``(N, D)``, or the paths
            ``(N,)`` of image files, which are read on demand.
        labels: ``(N,)`` indices into ``class_names``; -1 where there is no label.
        class_names: One name a class.
        names: ``(N,)`` what to call each sample: its path within the data set, or its row.
    """

    inputs: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    names: np.ndarray

    @classmethod
    def from_arrays(
        cls,
        inputs: np.ndarray,
        labels: np.ndarray | Sequence[str] | None = None,
        names: np.ndarray | Sequence[str] | None = None,
    ) -> "Samples":
        """Build a set from labels as users write them.

        Args:
            inputs: As the attribute.
            labels: An integer or a class name for each input; ``""`` means no label.
            names: As the attribute. The default is the row number.
        """
        if labels is None:
            labels = [""] * len(inputs)
        if len(labels) != len(inputs):
            raise ValueError(f"there are {len(inputs)} samples but {len(labels)} labels")
        distinct, indices = np.unique(np.asarray(labels), return_inverse=True)
        # macOS decomposes accents in file names, so one name can be spelled two ways.
        spelled = [unicodedata.normalize("NFC", str(label)) for label in distinct]
        names = np.arange(len(inputs)) if names is None else np.asarray(names, dtype=object)
        return cls(inputs, indices, spelled, names).relabelled(sorted_classes(spelled))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def on_disk(self) -> bool:
        """Whether the inputs are files that are decoded on demand."""
        return self.inputs.ndim == 1

    @property
    def label_names(self) -> np.ndarray:
        """Each sample's class name; ``""`` where it has none."""
        return np.array([*self.class_names, ""], dtype=object)[self.labels]

    def select(self, rows: np.ndarray) -> "Samples":
        """Return the samples at these indices, or where this mask is true."""
        return Samples(self.inputs[rows], self.labels[rows], self.class_names, self.names[rows])

    def relabelled(self, class_names: Sequence[str]) -> "Samples":
        """Return the samples with labels that index ``class_names``; -1 for other classes."""
        index = {name: i for i, name in enumerate(class_names)}
        table = np.array([index.get(name, UNLABELLED) for name in self.class_names] + [UNLABELLED])
        return replace(self, labels=table[self.labels], class_names=list(class_names))

    def without_unlabelled(self, warning: str) -> "Samples":
        """Return the samples that have a label, and log the others' names after ``warning``."""
        known = self.labels != UNLABELLED
        if known.all():
            return self
        _log.warning("%s: %s.", warning, some_of([str(name) for name in self.names[~known]]))
        return self.select(known)

    def fingerprint(self) -> str:
        """Return a digest of the labels and of the array or file names, wherever they lie."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update("\0".join(self.class_names).encode(errors="surrogateescape"))
        if self.on_disk:
            digest.update("\0".join(self.names).encode(errors="surrogateescape"))
            # Two data sets may well name their files alike.
            for path in self.inputs[:: max(1, len(self) // _FILES_WEIGHED)]:
                digest.update(b"%d," % Path(path).stat().st_size)
        else:
            digest.update(np.ascontiguousarray(self.inputs).data)
        return digest.hexdigest()[:32]

    def natural_format(self) -> ImageFormat | None:
        """Return the format that the images typically have, or None for feature vectors."""
        if self.on_disk:
            return typical_format(list(self.inputs[:: max(1, len(self) // _FILES_PROBED)]))
        return ImageFormat(*self.inputs.shape[1:]) if self.inputs.ndim == 4 else None

    def read(self, rows: np.ndarray | Sequence[int], image_format: ImageFormat | None) -> Tensor:
        """Return a batch: ``uint8`` images in ``image_format``, or features if that is None."""
        if (image_format is None) != (self.inputs.ndim == 2):
            wanted, found = "images", "feature vectors"
            if image_format is None:
                wanted, found = found, wanted
            raise ValueError(f"the model takes {wanted}, but the data holds {found}")
        batch = self.inputs[np.asarray(rows)]
        if image_format is not None and batch.shape[1:] != image_format.shape:
            convert = read_image if self.on_disk else reformat
            batch = np.stack([convert(item, image_format) for item in batch])
        return torch.from_numpy(batch)

    def prepared(self, image_format: ImageFormat | None) -> "Samples":
        """Decode every image once, and keep the pixels in memory if they fit in 512 MiB.

        Raises:
            ValueError: Some files cannot be read. The message names them.
        """
        if image_format is None or self.inputs.shape[1:] == image_format.shape:
            return self
        shape = (len(self), *image_format.shape)
        cache = np.empty(shape, np.uint8) if np.prod(shape) <= _CACHE_BYTES else None
        if cache is None and not self.on_disk:
            return self

        def decode(start: int) -> list[str]:
            problems = []
            for row in range(start, min(start + _FILES_A_TASK, len(self))):
                try:
                    pixels = self.read([row], image_format).numpy()
                except ValueError as error:
                    problems.append(str(error))
                else:
                    if cache is not None:
                        cache[row] = pixels[0]
            return problems

        problems = []
        bar = tqdm(total=len(self), desc="Checking images", delay=2, leave=False, disable=None)
        with bar, ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for found in pool.map(decode, range(0, len(self), _FILES_A_TASK)):
                problems += found
                bar.update(_FILES_A_TASK)
        if problems:
            raise ValueError(some_of(list(dict.fromkeys(problems)), most=10, separator="; "))
        return self if cache is None else replace(self, inputs=cache)


def sorted_classes(names: Sequence[str]) -> list[str]:
    """Return the distinct non-empty names, with numbers in numeric order: 2 before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split("([0-9]+)", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(set(names) - {""}, key=key)


def some_of(items: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """Return the first few items for a message, and how many are left out."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
