"""Read features or images, with their labels, from an ``.npz`` archive."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from largemargin.data._contents import Contents, by_part
from largemargin.data._parts import TEST, TRAIN, WHOLE, is_part, part_of
from largemargin.data._samples import Samples, joined
from largemargin.data._text import some_of, words_of

# In order of preference. The last are believed only beside labels.
_INPUTS = ("features", "embeddings", "images", "x", "feats", "imgs", "inputs", "data")
_LABELS = ("labels", "y", "label", "targets", "target")
_MODEL = "model"
_SPLITS = ("split", "splits", "subset", "set", "partition", "phase")


def read_npz(file: Path) -> Contents | None:
    """Return the parts of an archive, which its arrays' names or a ``split`` array tell."""
    if file.suffix.lower() != ".npz" or not file.is_file():
        return None
    if not zipfile.is_zipfile(file):
        raise ValueError(f"{file} is damaged or not an .npz archive")
    try:
        with np.load(file, allow_pickle=False) as archive:
            return _read_archive(archive)
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        hint = " (save labels with astype(str))" if "allow_pickle" in str(error) else ""
        raise ValueError(f"{file}: {error}{hint}") from error


def embedded_by(data: str | Path) -> str | None:
    """Return the `model_id` in an archive that ``largemargin embed`` wrote; else None."""
    if Path(data).suffix.lower() != ".npz" or not zipfile.is_zipfile(data):
        return None
    with np.load(data, allow_pickle=False) as archive:
        return str(archive[_MODEL]) if _MODEL in archive else None


def _read_archive(archive: Mapping[str, np.ndarray]) -> Contents:
    roles: dict[str, dict[str, str]] = defaultdict(dict)  # By the words that name a part.
    for key in archive:
        words = words_of(key.lower() if key.lower() in (*_INPUTS, *_LABELS) else key)
        if len(words) == 1 and words[0][:1] in "xy" and is_part(words[0][1:]):
            words = [words[0][0], words[0][1:]]
        for role in (*_LABELS, *_INPUTS):
            rest = "_".join(word for word in words if word != role)
            if role in words and (not rest or is_part(rest)):
                roles[rest][role] = key
                break
    found, used = defaultdict(list), {"names", _MODEL}
    for name, keys in roles.items():
        labels = next((keys[role] for role in _LABELS if role in keys), None)
        inputs = next((keys[r] for r in (_INPUTS if labels else _INPUTS[:4]) if r in keys), None)
        if inputs:
            values = _as_labels(archive[labels]) if labels else None
            samples = Samples.from_arrays(_as_inputs(archive[inputs]), values)
            found[part_of(name) or WHOLE].append(samples)
            used |= {inputs, labels or inputs}
    if not found:
        raise ValueError(f"expected arrays named features and labels, got {list(archive)}")
    parts = {part: joined(samples) for part, samples in found.items()}
    table = None
    if TRAIN in parts and WHOLE in parts:
        del parts[WHOLE]
        used -= set(roles[""].values())
    elif set(parts) == {WHOLE}:
        for key in archive:
            if key not in used and (divided := _divided(parts[WHOLE], key, archive)):
                table, parts, used = parts[WHOLE], divided, used | {key}
                break
    return Contents(
        parts, {"arrays that are not used": [k for k in archive if k not in used]}, table
    )


def _divided(samples: Samples, key: str, archive: Mapping[str, np.ndarray]) -> dict[str, Samples]:
    """Divide samples by an array of the parts' names, or by a mask such as ``is_train``."""
    marked = part_of(key)
    if key.lower() not in _SPLITS and not marked:
        return {}
    values = archive[key]
    if values.shape != (len(samples),):
        return {}
    if marked:
        if not np.isin(values, (0, 1)).all():
            return {}
        parts = np.where(values, marked, TEST if marked == TRAIN else TRAIN)
    else:
        names, rows = np.unique(values.astype(str), return_inverse=True)
        if unknown := [repr(str(name)) for name in names if not part_of(name)]:
            raise ValueError(f"{key} must hold train, val or test, got {some_of(unknown)}")
        parts = np.array([part_of(name) for name in names])[rows]
    return by_part(samples, parts)


def _as_inputs(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2 and array.dtype.kind in "fiub" and array.shape[1]:
        features = array.astype(np.float32, copy=False)
        finite = np.isfinite(features).all(axis=1)
        if not finite.all():
            raise ValueError(f"row {finite.argmin()} of the features is not finite")
        return features
    if array.dtype == np.uint8 and array.ndim == 3:
        return array[:, None]
    if array.dtype == np.uint8 and array.ndim == 4:
        if array.shape[1] in (1, 3):
            return array
        if array.shape[3] in (1, 3):
            return array.transpose(0, 3, 1, 2)
    raise ValueError(
        f"expected features (N, D) or uint8 grey or RGB images, got {array.dtype} {array.shape}"
    )


def _as_labels(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"labels must have shape (N,), got {array.shape}")
    if array.dtype.kind == "f":
        if not (np.isfinite(array) & (array == array.round())).all():
            raise ValueError("labels must be whole numbers or names, not fractions or NaN")
        return array.astype(np.int64)
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    # What astype(str) makes of a missing value.
    return (
        np.where(np.isin(array, ("nan", "<NA>")), "", array) if array.dtype.kind == "U" else array
    )
