"""Cosines of queries with a gallery of any size, one block at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from largemargin.evaluation._inputs import Values, as_embeddings, as_table, row_lengths

_QUERIES = 512
_ROWS = 4096  # With `_QUERIES`, a block of cosines that stays in the processor's cache.
_RUN = 64


class Nearest(NamedTuple):
    """Each query's best matches, the best first.

    Attributes:
        cosines: ``(Q, k)``.
        rows: ``(Q, k)``, positions in the gallery.
    """

    cosines: Tensor
    rows: Tensor


def nearest(queries: Values, gallery: Values, k: int = 1) -> Nearest:
    """Return the ``k`` gallery rows that have the highest cosines with each query.

    The search is exact, in float32 or the queries' float64, on the queries' device.

    Args:
        queries: ``(Q, D)``, of any length.
        gallery: ``(N, D)``, likewise. It is never copied whole, so it may be memory-mapped.
        k: From 1 to ``N``.

    Example:
        >>> nearest([[1.0, 0.1]], [[0, 1], [5, 0], [1, 1]], k=2).rows
        tensor([[1, 2]])
    """
    units, gallery = unit_queries(queries, "queries"), as_table(gallery, "gallery")
    if not 1 <= k <= len(gallery):
        raise ValueError(f"k must be from 1 to the gallery's {len(gallery)} rows, got {k}.")
    best = units.new_full((len(units), k), -torch.inf)
    rows = torch.zeros_like(best, dtype=torch.int64)
    for part, columns, cosines in cosine_blocks(units, gallery):
        values, places = _largest(cosines, min(k, cosines.shape[1]))
        best[part], chosen = torch.cat((best[part], values), 1).topk(k)
        rows[part] = torch.cat((rows[part], places + columns.start), 1).gather(1, chosen)
    return Nearest(best, rows)


def unit_queries(queries: Values, name: str) -> Tensor:
    """Return rows of length 1, in float32 unless they are float64."""
    rows = as_embeddings(queries, name)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return rows / row_lengths(rows, name)


def cosine_blocks(
    units: Tensor, gallery: Tensor | NDArray, order: NDArray | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield runs of queries and of gallery rows, with cosines that the next block overwrites.

    With ``order``, the gallery's rows are taken in that order.
    """
    if gallery.shape[1] != units.shape[1]:
        raise ValueError(
            f"queries and gallery must have one width, got {units.shape[1]} and {gallery.shape[1]}."
        )
    width = _ROWS if units.device.type == "cpu" else 16 * _ROWS
    space = units.new_empty(min(len(units), _QUERIES) * min(len(gallery), width))
    for first in range(0, len(gallery), width):
        columns = slice(first, min(first + width, len(gallery)))
        positions = np.arange(columns.start, columns.stop) if order is None else order[columns]
        rows = gallery[columns] if order is None else gallery[positions]
        block = as_embeddings(rows, "gallery").to(units)
        lengths = row_lengths(block, "gallery", positions)
        few = len(units) < units.shape[1]  # Then the cosines are fewer to divide than the rows.
        block = block if few else block / lengths
        for start in range(0, len(units), _QUERIES):
            part = slice(start, min(start + _QUERIES, len(units)))
            cosines = space[: (part.stop - start) * len(block)].view(-1, len(block))
            torch.mm(units[part], block.T, out=cosines)
            yield part, columns, cosines.div_(lengths.T) if few else cosines


def _largest(cosines: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return ``cosines.topk(k)``, which alone would take longer than the product."""
    if cosines.shape[1] % _RUN or cosines.shape[1] < 2 * k * _RUN:
        return cosines.topk(k)
    # The k largest values lie in the k runs whose maxima are largest.
    runs = cosines.unflatten(1, (-1, _RUN))
    chosen = runs.amax(2).topk(k).indices
    values, places = runs.gather(1, chosen[..., None].expand(-1, -1, _RUN)).flatten(1).topk(k)
    return values, chosen.gather(1, places // _RUN) * _RUN + places % _RUN
