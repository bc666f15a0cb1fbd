"""insightface's ``.bin`` files of image pairs, read without running their pickle."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from largemargin.data import Samples

_FOLDS = 10


@dataclass(frozen=True, eq=False, repr=False)
class PackedPairs:
    """Pairs of encoded images. Pair ``i`` is images ``2 i`` and ``2 i + 1``.

    Attributes:
        images: The ``2 P`` image files' bytes.
        same: ``(P,)``, true where both show one class.
        folds: ``(P,)``, from 0: ten runs of pairs, as insightface cuts them.
    """

    images: list[bytes]
    same: NDArray[np.bool_]
    folds: NDArray[np.int64]

    def samples(self) -> tuple[Samples, NDArray[np.int64]]:
        """Return the distinct images, to embed once, and the pairs' rows ``(P, 2)`` in them."""
        distinct: dict[bytes, int] = {}
        rows = [distinct.setdefault(image, len(distinct)) for image in self.images]
        samples = Samples.from_arrays(np.array(list(distinct), dtype=object))
        return samples, np.array(rows).reshape(-1, 2)


def read_packed_pairs(path: str | PathLike[str]) -> PackedPairs:
    """Read a verification set such as insightface's ``lfw.bin``.

    The file is a pickle, but nothing that it names is imported or called. One that names anything
    but bytes and NumPy's arrays is refused.
    """
    with Path(path).open("rb") as stream:
        try:
            images, flags = _InertUnpickler(stream, encoding="bytes").load()
            images = [_image(image) for image in images]
            same = np.asarray(flags.values if isinstance(flags, _Array) else list(map(int, flags)))
        except Exception as error:  # A damaged pickle can raise almost anything.
            reason = str(error)[:200] or type(error).__name__
            raise ValueError(
                f"{path} is damaged, or is not a pickle of images and their pairs' labels: {reason}"
            ) from None
    if not 0 < len(images) == 2 * len(same) or not np.isin(same, (0, 1)).all():
        raise ValueError(
            f"{path} must hold two images for each label, and labels that are true or false, "
            f"got {len(images)} images and {len(same)} labels."
        )
    sizes = [len(fold) for fold in np.array_split(same, _FOLDS)]
    return PackedPairs(images, same.astype(bool), np.arange(_FOLDS).repeat(sizes))


def _image(value: object) -> bytes:
    if isinstance(value, _Array) and value.values.dtype == np.uint8:
        value = value.data
    if not isinstance(value, bytes | bytearray):
        raise TypeError(f"an image is a {type(value).__name__}, not an encoded file.")
    return bytes(value)


class _Dtype:
    """Stands for a NumPy dtype of booleans or integers."""

    __slots__ = ("dtype",)

    def __init__(self, code: str | bytes) -> None:
        code = code.decode() if isinstance(code, bytes) else code
        if code not in ("b1", "u1", "i1", "i4", "i8"):
            raise TypeError(f"it has an array of type {code!r}.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] in (">", b">") else "<")


class _Array:
    """Stands for a NumPy array, and keeps its bytes."""

    __slots__ = ("data", "values")

    def __init__(self, data: bytes = b"", kind: _Dtype | None = None) -> None:
        self.data, self.values = data, np.frombuffer(data, kind.dtype if kind else np.uint8)

    def __setstate__(self, state: tuple) -> None:
        *_, kind, _, self.data = state
        self.values = np.frombuffer(self.data, kind.dtype)


class _InertUnpickler(pickle.Unpickler):
    """A pickle reaches code only through the names that this resolves."""

    def find_class(self, module: str, name: str) -> Any:
        # Made anew for each name, since a pickle can set attributes on what it is given.
        stand_ins: dict[str, Callable[..., object]] = {
            "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
            "numpy.ndarray": lambda: None,
            "numpy.dtype": lambda code, *_: _Dtype(code),
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda kind, data: _Array(data, kind).values.item(),
            "numpy.core.numeric._frombuffer": lambda data, kind, *_: _Array(data, kind),
        }
        stand_in = stand_ins.get(f"{module}.{name}".replace("._core.", ".core."))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which was not run.")
        return stand_in
