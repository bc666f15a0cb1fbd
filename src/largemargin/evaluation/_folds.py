"""The cross-validated pair protocol of Labeled Faces in the Wild (Huang et al. 2007)."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from largemargin.evaluation._inputs import Values, as_embeddings, as_flags, as_vector, unit_rows
from largemargin.evaluation._roc import Roc


@dataclass(frozen=True)
class Verification:
    """The result of `verify_pairs`.

    Attributes:
        fold_accuracies: Each fold's share of right decisions.
        thresholds: The cosine each fold was judged by, chosen on the other folds.
        roc: The curve of all folds together.
    """

    fold_accuracies: tuple[float, ...]
    thresholds: tuple[float, ...]
    roc: Roc

    @property
    def accuracy(self) -> float:
        """The mean over the folds."""
        return float(np.mean(self.fold_accuracies))

    @property
    def standard_error(self) -> float:
        """The standard error of that mean, which LFW asks to be reported beside it."""
        return float(np.std(self.fold_accuracies, ddof=1) / len(self.fold_accuracies) ** 0.5)


def verify_pairs(first: Values, second: Values, same: Values, folds: Values) -> Verification:
    """Judge each fold's pairs by the cosine threshold that is most accurate on the other folds.

    Every threshold is tried, not a grid. It lies midway between two scores, and the highest
    wins a tie.

    Args:
        first: ``(P, D)``, the embedding of one image of each pair.
        second: ``(P, D)``, the embedding of the other.
        same: ``(P,)`` booleans, true where both show one class.
        folds: ``(P,)``, the fold that each pair belongs to.
    """
    first, second = as_embeddings(first, "first").cpu(), as_embeddings(second, "second").cpu()
    if first.shape != second.shape:
        raise ValueError(
            "first and second must have the same shape, "
            f"got {tuple(first.shape)} and {tuple(second.shape)}."
        )
    same, folds = as_flags(same, "same", len(first)), as_vector(folds, "folds", len(first))
    if len(np.unique(folds)) < 2:
        raise ValueError(
            "The protocol chooses each fold's threshold on the other folds, so it needs two "
            "folds or more, got 1. For LFW, use pairs.txt, not a development list."
        )
    scores = torch.linalg.vecdot(unit_rows(first, "first"), unit_rows(second, "second")).numpy()

    accuracies, thresholds = [], []
    for fold in np.unique(folds):
        held_out = folds == fold
        threshold = _most_accurate_threshold(scores[~held_out], same[~held_out])
        accuracies.append(float(np.mean((scores[held_out] >= threshold) == same[held_out])))
        thresholds.append(threshold)
    return Verification(tuple(accuracies), tuple(thresholds), Roc.from_scores(scores, same))


def _most_accurate_threshold(scores: NDArray, same: NDArray) -> float:
    roc = Roc.from_scores(scores, same)
    best = int((roc.true_accepts - roc.false_accepts).argmax())
    # If rejecting or accepting every pair is best, the threshold is infinite.
    return float(np.append(roc.thresholds, -np.inf)[best : best + 2].mean())
