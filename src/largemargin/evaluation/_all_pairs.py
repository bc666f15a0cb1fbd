"""Metrics over every pair of a labelled set of embeddings, one block of pairs at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from largemargin._progress import progress
from largemargin.evaluation._inputs import Values, as_embeddings, as_vector, unit_rows
from largemargin.evaluation._roc import Roc, check_far, roc_from_counts

_BLOCK = 512  # A block of cosines stays in the processor's cache.
_LISTED_UP_TO = 3000  # Embeddings whose 4.5 million cosines are cheap to keep and sort.
_STEPS = 2**20  # Counters for each unit of cosine. More would not stay in the cache.
# A product's last bits depend on its place in the block, and so on the labels. Left in, they
# would break ties, and collapsed features would not score at chance.
_DECIMALS = 12


@dataclass(frozen=True)
class AllPairs:
    """What comparing every embedding with every other shows.

    Attributes:
        roc: The curve of the pairs' cosines, which has the EER and the TAR at any FAR.
        recall_at_1: See `recall_at_1`.
    """

    roc: Roc
    recall_at_1: float


def compare_all_pairs(embeddings: Values, labels: Values) -> AllPairs:
    """Score all ``N (N - 1) / 2`` pairs by their cosine, in one pass and ``O(N D)`` memory.

    No pair is left out. Cosines are float64, rounded to 12 decimals so that ties stay ties.
    Beyond 3,000 embeddings, the curve counts them in steps of 1e-6 instead of keeping them.

    Args:
        embeddings: ``(N, D)``, of any length. The work runs on their device.
        labels: ``(N,)`` integers or names.

    Example:
        >>> pairs = compare_all_pairs([[1, 0], [5, 1], [0, 2], [-1, 3]], ["a", "a", "b", "b"])
        >>> pairs.roc.eer, pairs.recall_at_1
        (0.0, 1.0)
    """
    units, classes = _sorted_by_class(embeddings, labels)
    tally = _ScoreList() if len(units) <= _LISTED_UP_TO else _ScoreCounts(units.device)
    neighbours = _Neighbours(units)
    for block in _blocks(units, classes):
        neighbours.add(block)
        tally.add(block)
    return AllPairs(tally.roc(), neighbours.recall())


def eer(embeddings: Values, labels: Values) -> float:
    """Return the equal error rate of all pairs. The arguments are `compare_all_pairs`'s."""
    return compare_all_pairs(embeddings, labels).roc.eer


def tar_at_far(embeddings: Values, labels: Values, far: float) -> float:
    """Return the true accept rate of all pairs at a false accept rate of at most ``far``.

    For several rates, call `compare_all_pairs` once and ask its ``roc``.
    """
    check_far(far)
    return compare_all_pairs(embeddings, labels).roc.tar_at_far(far)


def recall_at_1(embeddings: Values, labels: Values) -> float:
    """Return the share of embeddings whose nearest other embedding has the same label.

    An embedding that is alone in its class is a rival to the others, but not a query. A tie
    with another class is a miss, so collapsed features score 0 in any order.
    """
    units, classes = _sorted_by_class(embeddings, labels)
    neighbours = _Neighbours(units)
    for block in _blocks(units, classes):
        neighbours.add(block)
    return neighbours.recall()


def _sorted_by_class(embeddings: Values, labels: Values) -> tuple[Tensor, Tensor]:
    """Return unit rows and class numbers, sorted so that most blocks hold one kind of pair."""
    embeddings = as_embeddings(embeddings, "embeddings")
    names, numbers = np.unique(as_vector(labels, "labels", len(embeddings)), return_inverse=True)
    if not 2 <= len(names) < len(embeddings):
        raise ValueError(
            "Comparing pairs needs two classes or more, and a class with two samples or more, "
            f"got {len(embeddings)} samples in {len(names)} classes."
        )
    if embeddings.device.type == "mps":  # It has no float64.
        embeddings = embeddings.cpu()
    classes, order = torch.as_tensor(numbers, device=embeddings.device).sort(stable=True)
    return unit_rows(embeddings, "embeddings")[order], classes


@dataclass(frozen=True)
class _Block:
    """The cosines of one kind of pair between two runs of embeddings."""

    rows: slice
    columns: slice
    same: bool
    cosines: Tensor
    mask: Tensor | None  # The entries that are pairs of this kind; None for all of them.

    def values(self) -> Tensor:
        return self.cosines.flatten() if self.mask is None else self.cosines[self.mask]


def _blocks(units: Tensor, classes: Tensor) -> Iterator[_Block]:
    """Yield every pair exactly once."""
    size = _BLOCK if units.device.type == "cpu" else 8 * _BLOCK
    runs = [slice(start, start + size) for start in range(0, len(units), size)]
    spans = [(int(classes[run][0]), int(classes[run][-1])) for run in runs]
    places = combinations_with_replacement(range(len(runs)), 2)
    with progress("Comparing pairs", len(runs) * (len(runs) + 1) // 2, "block") as bar:
        for i, j in places:
            rows, columns = runs[i], runs[j]
            cosines = units[rows] @ units[columns].T
            if spans[i][1] < spans[j][0]:
                yield _Block(rows, columns, False, cosines, None)
            elif i != j and spans[i][0] == spans[j][1]:
                yield _Block(rows, columns, True, cosines, None)
            else:
                same = classes[rows, None] == classes[columns]
                for kind, mask in ((True, same), (False, ~same)):
                    yield _Block(rows, columns, kind, cosines, mask.triu(1) if i == j else mask)
            bar.update()


class _Neighbours:
    """Each embedding's highest cosine with another class (row 0) and with its own (row 1)."""

    def __init__(self, units: Tensor) -> None:
        self.best = units.new_full((2, len(units)), -torch.inf)

    def add(self, block: _Block) -> None:
        cosines = block.cosines
        if block.mask is not None:
            cosines = cosines.where(block.mask, -torch.inf)
        best = self.best[int(block.same)]
        best[block.rows].clamp_(min=cosines.amax(1))
        best[block.columns].clamp_(min=cosines.amax(0))

    def recall(self) -> float:
        rival, own = self.best.round(decimals=_DECIMALS)
        return int((own > rival).sum()) / int(own.isfinite().sum())


class _ScoreList:
    """Keeps every cosine."""

    def __init__(self) -> None:
        self.scores: dict[bool, list[Tensor]] = {True: [], False: []}

    def add(self, block: _Block) -> None:
        self.scores[block.same].append(block.values().round(decimals=_DECIMALS))

    def roc(self) -> Roc:
        scores = torch.cat(self.scores[True] + self.scores[False])
        return Roc.from_scores(scores, np.arange(len(scores)) < sum(map(len, self.scores[True])))


class _ScoreCounts:
    """Counts the different-class (row 0) and same-class (row 1) pairs at each step of cosine."""

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(2, 2 * _STEPS + 1, dtype=torch.int64, device=device)

    def add(self, block: _Block) -> None:
        steps = block.values().mul(_STEPS).add_(_STEPS + 0.5).long()
        self.counts[int(block.same)].scatter_add_(0, steps, steps.new_ones(1).expand_as(steps))

    def roc(self) -> Roc:
        different, same = self.counts.cpu().numpy()
        (seen,) = np.logical_or(different, same).nonzero()
        return roc_from_counts(seen / _STEPS - 1, same[seen], different[seen])
