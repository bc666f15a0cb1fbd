"""The folder that holds enrolled embeddings. docs/photos.md describes the format."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from largemargin._files import PARTIAL, replacing, sweep, write_json
from largemargin._lock import locked
from largemargin.data import composed, some_of, stored_digests
from largemargin.evaluation import nearest
from largemargin.gallery import _segments as store
from largemargin.gallery._calibration import Calibration, calibrate
from largemargin.gallery._means import updated_means
from largemargin.gallery._segments import Segment, decoded, encoded

FORMAT_VERSION = 1
DESCRIPTION = "gallery.json"
FALSE_ALARMS = 0.05
_FORMAT = "largemargin-gallery"

_log = logging.getLogger(__name__)


class Matches(NamedTuple):
    """What a search found for each of ``Q`` queries.

    Attributes:
        predictions: ``(Q,)`` the class whose mean is nearest, or ``""`` for unknown.
        scores: ``(Q,)`` the cosine with that mean.
        classes: ``(Q,)`` that class, whatever the score.
        thresholds: ``(Q,)`` the lowest score that gets that class as the answer.
        nearest_names: ``(Q, top)`` the nearest enrolled samples; for photos, their paths.
        nearest_classes: ``(Q, top)`` their classes.
        nearest_scores: ``(Q, top)`` their cosines, the best first.
    """

    predictions: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    thresholds: np.ndarray
    nearest_names: np.ndarray
    nearest_classes: np.ndarray
    nearest_scores: np.ndarray


class Gallery:
    """Labelled embeddings of one model, on disk. Every change is written at once, and atomically.

    Args:
        path: A folder that `create` or `enroll` made.

    Attributes:
        path: The folder.
        model: The name of the model whose embeddings it holds, or None if they came without one.
        width: The length of an embedding.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._read()

    @classmethod
    def create(
        cls,
        path: str | Path,
        width: int,
        *,
        model: str | None = None,
        files: Mapping[str, Path] | None = None,
    ) -> Self:
        """Make an empty gallery in a new or empty folder.

        Args:
            path: The folder.
            width: The length of an embedding.
            model: Any name for what makes the embeddings. `add` and `search` refuse others.
            files: To copy into the folder, under these names.
        """
        check_free(folder := Path(path).resolve())
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as temporary:
            made = Path(temporary, "gallery")
            for name, file in (files or {}).items():
                with replacing(made / name) as partial:
                    copyfile(file, partial)
            _describe(made, model, width, [], [], calibrate([], []))
            if folder.exists():
                folder.rmdir()
            made.rename(folder)
        return cls(path)

    def __len__(self) -> int:
        return sum(segment.length for segment in self._segments)

    def classes(self) -> dict[str, int]:
        """Return the number of samples in each class."""
        self._read()
        return {
            label: size
            for rows in (segment.rows() for segment in self._means)
            for label, size in zip(decoded(rows["label"]), rows["size"].tolist(), strict=True)
        }

    def add(
        self,
        embeddings: Tensor | ArrayLike,
        labels: Sequence[Any] | np.ndarray,
        names: Sequence[Any] | np.ndarray | None = None,
        *,
        model: str | None = None,
        digests: np.ndarray | None = None,
    ) -> int:
        """Enrol samples, and return how many were new. One that is there takes the new label.

        Args:
            embeddings: ``(N, width)``, of any length.
            labels: Each one's class.
            names: What to call each one in `Matches`. The default is its row.
            model: What made the embeddings, which must be the gallery's `model`.
            digests: ``uint64`` ``(N,)``, by which samples are known. By default the embeddings'.
        """
        vectors = self._checked(embeddings, model)
        names = np.arange(len(vectors)) if names is None else names
        if not len(vectors) == len(labels) == len(names):
            raise ValueError(
                f"there are {len(vectors)} embeddings, {len(labels)} labels and {len(names)} names"
            )
        if digests is None:
            digests = stored_digests(vectors.numpy())
        rows = store.table(
            label=encoded(composed(str(label)) for label in _plain(labels)),
            name=encoded(_plain(names)),
            digest=digests.astype("<u8"),
        )
        if (rows["label"] == b"").any():
            raise ValueError('every sample needs a label, as "" stands for unknown')
        with self._editing() as segments:
            new = _first_of_each(rows) & ~self._enrolled(rows)
            segments[:], moved = _without_copies(segments, rows["digest"][new])
            for start in range(0, new.sum(), store.MOST_ROWS):
                part = np.flatnonzero(new)[start : start + store.MOST_ROWS]
                units = F.normalize(vectors[part]).numpy()
                segments[:] = store.appended(segments, self.path, units, rows[part])
        if moved:
            _log.warning("Moved to another class: %s.", some_of(moved))
        return int(new.sum()) - len(moved)

    def remove(self, names: str | Iterable[str]) -> int:
        """Delete classes or single samples by their names, and return how many samples went.

        Raises:
            ValueError: A name matches nothing. Nothing is deleted then.
        """
        given = [names] if isinstance(names, str) else list(map(str, names))
        labels, files = encoded(map(composed, given)), encoded(Path(n).resolve() for n in given)
        with self._editing() as segments:
            tables = [segment.rows() for segment in segments]
            masks = [np.zeros(len(table), dtype=bool) for table in tables]
            found = np.zeros(len(given), dtype=bool)
            # A class's name never also stands for a sample, which may be called `3` as well.
            for column, wanted in (("label", labels), ("name", encoded(given)), ("name", files)):
                sought = wanted[~found]
                for table, mask in zip(tables, masks, strict=True):
                    mask |= (hits := np.isin(table[column], sought))
                    found |= np.isin(wanted, table[column][hits])
            if not found.all():
                missing = some_of([repr(name) for name in np.array(given, dtype=object)[~found]])
                raise ValueError(f"{self.path} has no class or sample called {missing}")
            segments[:] = store.without(segments, masks)
        return sum(int(mask.sum()) for mask in masks)

    def search(
        self,
        embeddings: Tensor | ArrayLike,
        *,
        model: str | None = None,
        top: int = 0,
        false_alarms: float = FALSE_ALARMS,
        threshold: float | None = None,
    ) -> Matches:
        """Find each query's class, exactly, with one segment in memory at a time.

        Args:
            embeddings: ``(Q, width)``. The work runs on their device.
            model: As in `add`.
            top: How many of the nearest samples to list too; all, if there are fewer.
            false_alarms: The share of strangers that may get an answer. A warning is logged if
                the gallery is too small to hold to it.
            threshold: The lowest cosine that gets an answer, in place of ``false_alarms``.
        """
        check_search(top, false_alarms, threshold)
        while True:
            self._read()
            if not self._segments:
                raise ValueError(f"{self.path} is empty. Enrol some samples first.")
            queries, searched = self._checked(embeddings, model, device=None), self._segments
            try:
                scores, rows = _search(queries, searched, min(top, len(self)))
                if top and len(self) == sum(segment.length for segment in self._means):
                    # Each class's only sample is its mean, which saves the second search.
                    ones = np.ones(rows.shape)
                    best, means = scores, store.table(label=rows["label"], size=ones, cosine=ones)
                else:
                    best, means = _search(queries, self._means, 1)
                break
            except FileNotFoundError:  # Unless another command has just changed the gallery.
                if Gallery(self.path)._segments == searched:
                    raise
        best, means = best[:, 0], means[:, 0]
        classes = decoded(means["label"])
        if threshold is None:
            thresholds = self._calibration.thresholds(means, false_alarms)
        else:
            thresholds = np.full(len(best), float(threshold))
        predictions = np.where(best >= thresholds, classes, "")
        listed = decoded(rows["name"]), decoded(rows["label"]), scores
        return Matches(predictions, best, classes, thresholds, *listed)

    def check_model(self, model: str | None) -> None:
        """Raise ValueError unless this is the name of the gallery's `model`."""
        if model != self.model:
            own, given = (f"model {m}" if m else "an unnamed model" for m in (self.model, model))
            raise ValueError(
                f"{self.path} holds embeddings of {own}, which cannot be compared with those of "
                f"{given}. To change the model, enrol everything into a new gallery."
            )

    def _checked(
        self, embeddings: Tensor | ArrayLike, model: str | None, device: str | None = "cpu"
    ) -> Tensor:
        self.check_model(model)
        if not isinstance(embeddings, Tensor):
            embeddings = torch.from_numpy(np.require(embeddings, np.float32, ["C", "W"]))
        vectors = embeddings.detach().to(device, torch.float32)
        if vectors.ndim != 2 or vectors.shape[1] != self.width or not len(vectors):
            shape = tuple(vectors.shape)
            raise ValueError(f"embeddings must have shape (N, {self.width}), got {shape}")
        if not (finite := vectors.norm(dim=1).isfinite()).all():
            raise ValueError(f"embedding {int(finite.int().argmin())} is not finite")
        return vectors

    def _enrolled(self, rows: np.ndarray) -> np.ndarray:
        """Return which rows the gallery has already, with the same label."""
        found = np.zeros(len(rows), dtype=bool)
        order = rows["digest"].argsort(kind="stable")
        digests = rows["digest"][order]
        for old in (segment.rows() for segment in self._segments):
            places = order[digests.searchsorted(old["digest"]).clip(max=len(rows) - 1)]
            same = (rows["digest"][places] == old["digest"]) & (
                rows["label"][places] == old["label"]
            )
            found[places[same]] = True
        return found

    @contextmanager
    def _editing(self) -> Iterator[list[Segment]]:
        """Yield the list of segments, and commit what it holds if the block succeeds."""
        with locked(self.path, "is being changed by another command. Try again when that ends."):
            self._read()
            segments = list(self._segments)
            try:
                yield segments
                if segments != self._segments:
                    changed = _changed_classes(self._segments, segments)
                    means = updated_means(self._means, segments, changed, self.path)
                    calibration = calibrate(segments, means)
                    _describe(self.path, self.model, self.width, segments, means, calibration)
            finally:
                self._read()
                sweep(self.path / DESCRIPTION)
                store.delete_unlisted(self.path, [*self._segments, *self._means])

    def _read(self) -> None:
        file = self.path / DESCRIPTION
        if not file.is_file():
            raise FileNotFoundError(f"{self.path} is not a gallery: it has no {DESCRIPTION}")
        try:
            description = json.loads(file.read_text(encoding="utf-8-sig"))
            if description["format"] != _FORMAT:
                raise KeyError("format")
            if description["format_version"] <= FORMAT_VERSION:
                self.model: str | None = description["model"]
                self.width = int(description["width"])
                self._segments = _listed(self.path, description["samples"])
                self._means = _listed(self.path, description["means"])
                self._calibration = Calibration(**description["calibration"])
                return
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged or not largemargin's: {error!r}") from error
        raise ValueError(
            f"{self.path} has format version {description['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade largemargin."
        )


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use. A new gallery needs a new or empty folder.")


def check_search(top: int, false_alarms: float, threshold: float | None) -> None:
    if top < 0:
        raise ValueError(f"top must be at least 0, got {top}")
    if threshold is not None and not -1 <= threshold <= 1:
        raise ValueError(f"threshold must be a cosine, from -1 to 1, got {threshold}")
    if not 0 < false_alarms < 1:
        raise ValueError(f"false_alarms must be above 0 and below 1, got {false_alarms}")


def _describe(
    folder: Path,
    model: str | None,
    width: int,
    segments: list[Segment],
    means: list[Segment],
    calibration: Calibration,
) -> None:
    description = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "model": model,
        "width": width,
        "samples": {segment.name: segment.length for segment in segments},
        "means": {segment.name: segment.length for segment in means},
        "calibration": calibration._asdict(),
    }
    write_json(folder / DESCRIPTION, description)


def _listed(folder: Path, lengths: dict[str, int]) -> list[Segment]:
    if not all(map(store.NAME.fullmatch, lengths)):
        raise ValueError("a segment's name is not 32 hexadecimal digits")
    return [Segment(folder, name, int(lengths[name])) for name in lengths]


def _changed_classes(before: list[Segment], after: list[Segment]) -> np.ndarray:
    """Return the sorted labels of the samples that only one of two lists of segments has."""
    tables = [segment.rows() for segment in set(before) ^ set(after)]
    rows = np.concatenate([store.table(digest=t["digest"], label=t["label"]) for t in tables])
    rows = rows[rows["digest"].argsort()]
    kept = rows[1:] == rows[:-1]  # Rewritten with the rest of its segment.
    return np.unique(rows["label"][~(np.r_[kept, False] | np.r_[False, kept])])


def _plain(values: Any) -> Sequence[Any]:
    return values.tolist() if isinstance(values, (Tensor, np.ndarray)) else values


def _first_of_each(rows: np.ndarray) -> np.ndarray:
    _, firsts, groups = np.unique(rows["digest"], return_index=True, return_inverse=True)
    if (disputed := rows["label"] != rows["label"][firsts[groups]]).any():
        names = some_of(list(decoded(rows["name"][disputed])))
        _log.warning("Skipping copies of samples in another class: %s.", names)
    return firsts[groups] == np.arange(len(rows))


def _without_copies(
    segments: list[Segment], digests: np.ndarray
) -> tuple[list[Segment], list[str]]:
    """Return the segments less the samples with these digests, and those samples' names."""
    masks = [np.isin(segment.rows()["digest"], digests) for segment in segments]
    names = (old.rows()["name"][mask] for old, mask in zip(segments, masks, strict=True))
    return store.without(segments, masks), [name for part in names for name in decoded(part)]


def _search(queries: Tensor, segments: list[Segment], top: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``(Q, top)`` best cosines, and their rows."""
    scores = queries.new_full((len(queries), top), -torch.inf)
    rows = torch.zeros_like(scores, dtype=torch.int64)
    for index, segment in enumerate(segments if top else ()):
        found = nearest(queries, segment.vectors(), min(top, segment.length))
        scores, chosen = torch.cat((scores, found.cosines), 1).topk(top)
        rows = torch.cat((rows, found.rows * len(segments) + index), 1).gather(1, chosen)
    places, owners = np.divmod(rows.cpu().numpy(), len(segments))
    found_rows = np.empty(places.shape, np.result_type(*(s.rows().dtype for s in segments)))
    for index in np.unique(owners):
        found_rows[owners == index] = segments[index].rows()[places[owners == index]]
    return scores.clamp(-1, 1).cpu().numpy(), found_rows
