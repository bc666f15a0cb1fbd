"""Cosine scores of listed pairs, with adaptive symmetric normalisation (Matejka et al. 2017)."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from largemargin._progress import progress
from largemargin.evaluation._inputs import Values, as_embeddings, as_vector, row_lengths
from largemargin.evaluation._search import unit_queries

_PAIRS = 1024
_COSINES = 2**22
_NO_SPREAD = 1e-6

_log = logging.getLogger(__name__)


def score_trials(
    embeddings: Values,
    first: Values,
    second: Values,
    *,
    cohort: Values | None = None,
    top: int = 300,
    mean: Values | None = None,
) -> NDArray[np.float64]:
    """Return each pair's cosine ``c`` or, given a cohort, its AS-norm score.

    That is the mean over the pair's two sides of ``(c - mu) / sd``, where ``mu`` and ``sd`` are
    the mean and the population deviation of that side's ``top`` highest cosines with the cohort.

    Args:
        embeddings: ``(N, D)``. The work runs on the CPU.
        first: ``(P,)``, the row of one side of each pair.
        second: ``(P,)``, the row of the other.
        cohort: ``(M, D)``, embeddings of classes that are in no pair.
        top: At least 2. With ``M`` or more, the whole cohort counts, which is S-norm.
        mean: ``(D,)``, subtracted from the embeddings and the cohort before all else.

    Example:
        >>> score_trials([[1, 0], [3, 4], [0, 2]], first=[0, 1], second=[1, 2]).round(3)
        array([0.6, 0.8])
    """
    vectors = _centred(embeddings, "embeddings", mean)
    left = _as_rows(first, "first", None, len(vectors))
    right = _as_rows(second, "second", len(left), len(vectors))
    lengths = row_lengths(vectors, "embeddings").double()[:, 0]
    cosines = torch.empty(len(left), dtype=torch.float64)
    for out, a, b in zip(*(side.split(_PAIRS) for side in (cosines, left, right)), strict=True):
        products = torch.linalg.vecdot(vectors[a].double(), vectors[b].double())
        torch.div(products, lengths[a] * lengths[b], out=out)
    if cohort is None:
        return cosines.numpy()

    others = unit_queries(_centred(cohort, "cohort", mean), "cohort").to(vectors.dtype)
    if others.shape[1] != vectors.shape[1]:
        raise ValueError(
            f"cohort must have the embeddings' width, {vectors.shape[1]}, got {others.shape[1]}."
        )
    if min(top, len(others)) < 2:
        raise ValueError(f"top and the cohort must be 2 or more, got {top} and {len(others)} rows.")
    used, sides = torch.stack((left, right)).unique(return_inverse=True)
    mu, sd = _cohort_statistics(vectors, used, others, min(top, len(others)))
    return ((cosines - mu[sides]) / sd[sides]).mean(0).numpy()


def _centred(values: Values, name: str, mean: Values | None) -> Tensor:
    rows = as_embeddings(values, name).cpu()
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if mean is None:
        return rows
    return rows - torch.tensor(as_vector(mean, "mean", rows.shape[1]), dtype=rows.dtype)


def _as_rows(values: Values, name: str, length: int | None, count: int) -> Tensor:
    rows = as_vector(values, name, length)
    if not len(rows) or rows.dtype.kind not in "iu" or not 0 <= rows.min() <= rows.max() < count:
        raise ValueError(f"{name} must hold row numbers from 0 to {count - 1}.")
    return torch.from_numpy(rows.astype(np.int64))


def _cohort_statistics(vectors: Tensor, used: Tensor, cohort: Tensor, top: int) -> Tensor:
    """Return the mean (row 0) and the deviation (row 1) of each used vector's top cosines."""
    parts, shared = [], 0
    blocks = used.split(max(64, _COSINES // len(cohort)))
    space = cohort.new_empty(len(blocks[0]), len(cohort))
    with progress("Scoring the cohort", len(used)) as bar:
        for rows in blocks:
            units = unit_queries(vectors[rows], "embeddings")
            cosines = torch.mm(units, cohort.T, out=space[: len(rows)]).numpy()
            cosines.partition(-top)  # NumPy's is vectorised, and several times faster than `topk`.
            highest = cosines[:, -top:].astype(np.float64)
            parts.append((highest.mean(1), highest.std(1)))
            shared += int((highest.max(1) > 1 - _NO_SPREAD).sum())
            bar.update(len(rows))
    statistics = torch.from_numpy(np.concatenate(parts, axis=1))
    if statistics[1].min() < _NO_SPREAD:
        raise ValueError(
            f"The {top} highest cosines of embeddings[{used[statistics[1].argmin()]}] with the "
            "cohort are all equal, so they cannot scale its scores. Is it zero, or does the "
            "cohort repeat one vector?"
        )
    if shared:
        _log.warning("The cohort holds %d of the scored embeddings, which biases them.", shared)
    return statistics
