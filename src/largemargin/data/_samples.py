"""A set of labelled inputs, in memory or on disk."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from largemargin.data._classes import respelled, sorted_classes
from largemargin.data._decoding import Survey, survey
from largemargin.data._depth import Span, levels_for
from largemargin.data._images import (
    ImageFormat,
    LazyImages,
    read_header,
    read_image,
    typical_format,
)
from largemargin.data._text import composed, some_of

UNLABELLED = -1
_FILES_PROBED = 1000
_FILES_WEIGHED = 32

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Samples:
    """Images or feature vectors, with their labels.

    Attributes:
        inputs: ``uint8`` images ``(N, C, H, W)``, ``float32`` features ``(N, D)``, or ``(N,)``
            paths of image files, their bytes or records of an LMDB, which are decoded on demand.
        labels: ``(N,)`` indices into ``class_names``; -1 where there is no label.
        class_names: One name a class.
        names: ``(N,)`` what to call each sample: its path within the data set, or its row.
    """

    inputs: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    names: np.ndarray
    _survey: Survey | None = field(default=None, repr=False)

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
        spelled = [composed(str(label)) for label in distinct]
        names = np.arange(len(inputs)) if names is None else np.asarray(names, dtype=object)
        return cls(inputs, indices, spelled, names).relabelled(sorted_classes(spelled))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def on_disk(self) -> bool:
        """Whether the inputs are files or records, and not arrays."""
        return self.inputs.ndim == 1

    @property
    def label_names(self) -> np.ndarray:
        """Each sample's class name; ``""`` where it has none."""
        return np.array([*self.class_names, ""], dtype=object)[self.labels]

    def select(self, rows: np.ndarray) -> "Samples":
        """Return the samples at these indices, or where this mask is true."""
        found = self._survey and self._survey.select(rows)
        own: Any = self.inputs
        inputs: Any = (
            replace(own, images=own.images[rows]) if isinstance(own, LazyImages) else own[rows]
        )
        return Samples(inputs, self.labels[rows], self.class_names, self.names[rows], found)

    def relabelled(self, class_names: Sequence[str]) -> "Samples":
        """Return the samples with labels that index ``class_names``; -1 for other classes.

        A name that differs only in spelling, such as ``Cat`` for ``cat``, is the same class.
        """
        index = {name: i for i, name in enumerate(class_names)}
        own = respelled(self.class_names, class_names)
        table = np.array([index.get(name, UNLABELLED) for name in own] + [UNLABELLED])
        return replace(self, labels=table[self.labels], class_names=list(class_names))

    def without_empty_classes(self) -> "Samples":
        """Return the samples with only those class names that some of them have."""
        used = np.unique(self.labels[self.labels != UNLABELLED])
        return self.relabelled([self.class_names[label] for label in used])

    def without(self, unwanted: np.ndarray, warning: str) -> "Samples":
        """Return the samples where a mask is false, and log the others' names after ``warning``."""
        if not unwanted.any():
            return self
        _log.warning("%s: %s.", warning, some_of([str(name) for name in self.names[unwanted]]))
        return self.select(~unwanted)

    def without_unlabelled(self, warning: str) -> "Samples":
        """Return the samples that have a label, and log the others' names after ``warning``."""
        return self.without(self.labels == UNLABELLED, warning)

    def fingerprint(self) -> str:
        """Return a digest of the labels and of the array or file names, wherever they lie.

        Runs of format version 1 know their data by it. `digests` knows each sample.
        """
        in_files = self.on_disk and all(isinstance(path, (str, Path)) for path in self.inputs[:1])
        if isinstance(self.inputs, LazyImages) or (self.on_disk and not in_files):
            entries = list(zip(self.names, self.label_names, strict=True))
            return hashlib.sha256(repr(entries).encode()).hexdigest()[:32]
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
            return typical_format(list(self._probed().inputs))
        return ImageFormat(*self.inputs.shape[1:]) if self.inputs.ndim == 4 else None

    def levelled(self, image_format: ImageFormat | None) -> ImageFormat | None:
        """Return the format with one bit depth for all these images, unless it has its own."""
        if not _lacks_levels(image_format) or not self.on_disk:
            return image_format
        if self._survey is None and not self._probed()._has_deep_images():
            return image_format
        spans = (self._survey or survey(self.inputs, image_format, clip=True)).spans
        return replace(image_format, levels=levels_for(spans))

    def read(self, rows: np.ndarray | Sequence[int], image_format: ImageFormat | None) -> Tensor:
        """Return a batch: ``uint8`` images in ``image_format``, or features if that is None."""
        self._check_kind(image_format)
        rows = np.asarray(rows)
        if (found := self._surveyed_in(image_format)) and found.pixels is not None:
            return torch.from_numpy(found.pixels[found.rows[rows]])
        batch = self.inputs[rows]
        if image_format is not None and batch.shape[1:] != image_format.shape:
            batch = np.stack([read_image(item, image_format) for item in batch])
        return torch.from_numpy(batch)

    def streams(self, image_format: ImageFormat | None) -> bool:
        """Return whether `read` has to fetch the images from disk."""
        found = self._surveyed_in(image_format)
        return self.on_disk and (found is None or found.pixels is None)

    def checked(self, image_format: ImageFormat | None) -> "Samples":
        """Decode and digest every sample once, and remember the pixels if they fit in 512 MiB.

        Raises:
            ValueError: Some files cannot be read. The message names them.
        """
        if self._surveyed_in(image_format):
            return self
        self._check_kind(image_format)
        return replace(self, _survey=survey(self.inputs, image_format))

    def digests(self, image_format: ImageFormat | None) -> np.ndarray:
        """Return ``uint64`` ``(N, 2)``: a digest of each sample as stored, and one as decoded.

        Two samples are the same if either digest is. This is free once they are `checked`.
        """
        found = self.checked(image_format)._survey
        assert found is not None
        return found.digests

    def prepared(self, image_format: ImageFormat | None) -> "Samples":
        """As `checked`, but with the pixels as ``inputs`` if they fit."""
        if image_format is None or self.inputs.shape[1:] == image_format.shape:
            return self
        checked = self.checked(image_format)
        found = checked._survey
        if found is None or found.pixels is None:
            return checked
        whole = np.array_equal(found.rows, np.arange(len(found.pixels)))
        pixels = found.pixels if whole else found.pixels[found.rows]
        return replace(self, inputs=pixels, _survey=replace(found, pixels=None))

    def _surveyed_in(self, image_format: ImageFormat | None) -> Survey | None:
        return self._survey if self._survey and self._survey.made_in(image_format) else None

    def _probed(self, count: int = _FILES_PROBED) -> "Samples":
        return self.select(np.arange(0, len(self), max(1, len(self) // count)))

    def _has_deep_images(self) -> bool:
        with suppress(ValueError):  # Whoever decodes them names all the damaged ones.
            return any(read_header(image).deep for image in self.inputs)
        return False

    def _check_kind(self, image_format: ImageFormat | None) -> None:
        if (image_format is None) != (self.inputs.ndim == 2):
            wanted, found = "images", "feature vectors"
            if image_format is None:
                wanted, found = found, wanted
            raise ValueError(f"the model takes {wanted}, but the data holds {found}")


def joined(parts: Sequence[Samples]) -> Samples:
    """Return the samples of several parts of one data set, one part after the other."""
    if len(parts) == 1:
        return parts[0]
    if len(shapes := {part.inputs.shape[1:] for part in parts}) > 1:
        raise ValueError(f"the parts of the data differ in shape: {sorted(shapes)}")
    names = np.concatenate([part.names for part in parts]) if parts[0].on_disk else None
    labels = np.concatenate([part.label_names for part in parts]).astype(str)
    arrays: list[Any] = [part.inputs for part in parts]
    if all(isinstance(array, LazyImages) for array in arrays):
        inputs = replace(arrays[0], images=np.concatenate([array.images for array in arrays]))
    else:
        inputs = np.concatenate([array[:] for array in arrays])
    return Samples.from_arrays(inputs, labels, names)


def checked_alike(
    parts: Sequence[Samples], image_format: ImageFormat | None
) -> tuple[list[Samples], ImageFormat | None]:
    """Return the parts `Samples.checked`, and the format with one bit depth for them all."""
    if not _lacks_levels(image_format):
        return [part.checked(image_format) for part in parts], image_format

    def surveys(rows: Sequence[Samples], spans: list[Span]) -> list[Survey]:
        guess = replace(image_format, levels=levels_for(spans))
        return [survey(part.inputs, guess, clip=True) for part in rows]

    for part in parts:
        part._check_kind(image_format)
    # A few images usually show the depth. If all of them show another, they are decoded again.
    few = [part._probed(_FILES_WEIGHED) for part in parts if part.on_disk]
    few = [part for part in few if part._has_deep_images()]
    found = surveys(parts, [span for one in surveys(few, []) for span in one.spans])
    spans = [span for one in found for span in one.spans]
    fitted = replace(image_format, levels=levels_for(spans))
    parts = [replace(part, _survey=one) for part, one in zip(parts, found, strict=True)]
    return [part.checked(fitted) for part in parts], fitted


def _lacks_levels(image_format: ImageFormat | None) -> TypeGuard[ImageFormat]:
    return image_format is not None and image_format.levels is None and not image_format.plain
