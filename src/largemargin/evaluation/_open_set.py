"""Open-set identification: finding a query's class in a gallery that may not have it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from largemargin.evaluation._inputs import Values, as_table, as_vector
from largemargin.evaluation._search import cosine_blocks, unit_queries

_TIE = 1e-6  # A product's last bits depend on its place in the block, and must not break a tie.


@dataclass(frozen=True, eq=False)
class OpenSet:
    """What searching a gallery gave. A search answers if its best cosine reaches the threshold.

    Attributes:
        enrolled: For each query whose class is in the gallery, its best cosine, or minus infinity
            if another class is as near.
        strangers: For each other query, its best cosine.
    """

    enrolled: NDArray[np.float64]
    strangers: NDArray[np.float64]

    @property
    def rank_1(self) -> float:
        """The share of the enrolled queries whose own class comes first, at any cosine."""
        return 1 - self._misses(-2.0)

    def threshold_at(self, false_alarms: float) -> float:
        """Return the lowest threshold at which at most this share of the strangers get an answer.

        A share below ``1 / len(strangers)`` cannot be measured, and gives the same result as 0.
        """
        if not 0 <= false_alarms <= 1:
            raise ValueError(f"false_alarms must be a share from 0 to 1, got {false_alarms}.")
        if not (count := len(self.strangers)):
            raise ValueError("False alarms need queries whose class is not in the gallery.")
        allowed = math.floor(false_alarms * count + 1e-9)  # 0.29 * 100 falls just short of 29.
        if allowed == count:
            return -2.0
        return float(np.nextafter(np.sort(self.strangers)[-allowed - 1].item(), np.inf))

    def misses_at(self, false_alarms: float) -> float:
        """Return the share of the enrolled queries that get no answer or a wrong one.

        This is NIST's FNIR at rank 1, at an FPIR of ``false_alarms``. The DIR is 1 less this.
        """
        return self._misses(self.threshold_at(false_alarms))

    def _misses(self, threshold: float) -> float:
        if not len(self.enrolled):
            raise ValueError("Misses need queries whose class is in the gallery.")
        return float(np.mean(self.enrolled < np.float64(threshold)))


def search_open_set(
    queries: Values, labels: Values, gallery: Values, gallery_labels: Values
) -> OpenSet:
    """Search a gallery for each query, by cosine. A class scores as its nearest row does.

    Args:
        queries: ``(Q, D)``. The work runs on their device.
        labels: ``(Q,)`` integers or names. Those that the gallery lacks mark the strangers.
        gallery: ``(N, D)``. It is never copied whole, so it may be memory-mapped.
        gallery_labels: ``(N,)``, of the same kind as ``labels``.

    Example:
        >>> queries, labels = [[9, 1], [2, 3], [2, 1]], ["ann", "bo", "cy"]
        >>> result = search_open_set(queries, labels, [[1, 0], [0, 1]], ["ann", "bo"])
        >>> result.rank_1, result.misses_at(false_alarms=0)
        (1.0, 0.5)
    """
    units, gallery = unit_queries(queries, "queries"), as_table(gallery, "gallery")
    labels = as_vector(labels, "labels", len(units))
    known = as_vector(gallery_labels, "gallery_labels", len(gallery))
    if (labels.dtype.kind in "OSU") != (known.dtype.kind in "OSU"):
        raise ValueError("labels and gallery_labels must both be names, or both be numbers.")
    names, classes = np.unique(known, return_inverse=True)
    places = names.searchsorted(labels).clip(max=len(names) - 1)
    wanted = np.where(names[places] == labels, places, -1)

    # With both sides sorted by class, only a thin band of each block needs a mask.
    query_order, order = wanted.argsort(), classes.argsort(kind="stable")
    units, sought, classes = units[query_order], wanted[query_order], classes[order]
    own, rival = units.new_full((2, len(units)), -torch.inf)
    for part, columns, cosines in cosine_blocks(units, gallery, order):
        offered = classes[columns]
        band = slice(*sought[part].searchsorted([offered[0], offered[-1] + 1]))
        if band.start < band.stop:
            same = torch.as_tensor(sought[part][band, None] == offered, device=units.device)
            own[part][band].clamp_(min=cosines[band].where(same, -torch.inf).amax(1))
            cosines[band].masked_fill_(same, -torch.inf)
        rival[part].clamp_(min=cosines.amax(1))

    found, best = torch.stack((own, rival)).cpu().double().numpy()[:, query_order.argsort()]
    return OpenSet(np.where(found > best + _TIE, found, -np.inf)[wanted >= 0], best[wanted < 0])
