"""Checks and conversions of what the metrics are given."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Values = Tensor | ArrayLike


def as_vector(values: Values, name: str, length: int | None = None) -> NDArray:
    """Return ``values`` as a 1-D array, of the given length if there is one."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bfloat16
    vector = np.asarray(values)
    if vector.ndim != 1 or length not in (None, len(vector)):
        expected = "N" if length is None else length
        raise ValueError(f"{name} must have shape ({expected},), got {vector.shape}.")
    if vector.dtype.kind == "f" and not np.isfinite(vector).all():
        raise ValueError(f"{name}[{np.isfinite(vector).argmin()}] is not finite.")
    return vector


def as_flags(values: Values, name: str, length: int) -> NDArray[np.bool_]:
    """Return ``values`` as booleans, refusing anything but booleans, 0 and 1."""
    vector = as_vector(values, name, length)
    if not np.isin(vector, (0, 1)).all():
        raise ValueError(f"{name} must hold only True and False, or 1 and 0.")
    return vector.astype(bool)


def as_table(values: Values, name: str) -> Tensor | NDArray:
    """Return ``values`` as an ``(N, D)`` tensor or array, without copying either."""
    table = values if isinstance(values, Tensor) else np.asarray(values)
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"{name} must have shape (N, D), got {tuple(table.shape)}.")
    return table


def as_embeddings(values: Values, name: str) -> Tensor:
    """Return ``values`` as an ``(N, D)`` tensor without a gradient."""
    table = as_table(values, name)
    if isinstance(table, Tensor):
        return table.detach()
    # Torch shares memory only with writable arrays whose strides are positive.
    return torch.from_numpy(np.require(table, requirements=["C", "W"]))


def row_lengths(rows: Tensor, name: str, positions: NDArray | None = None) -> Tensor:
    """Return ``(N, 1)`` divisors that give length 1. A zero row stays zero, so its cosines are 0.

    ``positions`` numbers the rows in an error.
    """
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    if not lengths.max().isfinite():
        row = int(lengths.isfinite().int().argmin())
        row = row if positions is None else positions[row]
        raise ValueError(f"{name}[{row}] is not finite. The model may have diverged.")
    return lengths.where(lengths > 0, 1)


def unit_rows(embeddings: Tensor, name: str) -> Tensor:
    """Return float64 rows of length 1."""
    rows = embeddings.to(torch.float64, copy=True)
    return rows.div_(row_lengths(rows, name))
