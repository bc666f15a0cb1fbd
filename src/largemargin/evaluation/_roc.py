"""The ROC curve of a verification task, and the figures that are read from it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from largemargin.evaluation._inputs import Values, as_flags, as_vector


@dataclass(frozen=True, eq=False, repr=False)
class Roc:
    """How many pairs each threshold accepts. A pair is accepted if ``score >= threshold``.

    The points are those of ``sklearn.metrics.roc_curve(drop_intermediate=False)``.

    Attributes:
        thresholds: Infinity, then every distinct score, falling.
        true_accepts: The same-class pairs accepted at each threshold.
        false_accepts: The different-class pairs accepted at each threshold.

    Example:
        >>> roc = Roc.from_scores([0.9, 0.6, 0.5, 0.1], [True, False, True, False])
        >>> roc.eer, roc.tar_at_far(0.0), roc.auc
        (0.5, 0.5, 0.75)
    """

    thresholds: NDArray[np.float64]
    true_accepts: NDArray[np.int64]
    false_accepts: NDArray[np.int64]

    @classmethod
    def from_scores(cls, scores: Values, same: Values) -> "Roc":
        """Return the curve of a list of pairs.

        Args:
            scores: ``(P,)`` similarities, higher for pairs that are more alike.
            same: ``(P,)`` booleans, true where a pair shows one class.
        """
        scores = as_vector(scores, "scores")
        same = as_flags(same, "same", len(scores))
        distinct, totals = np.unique(scores, return_counts=True)
        matches = np.bincount(distinct.searchsorted(np.sort(scores[same])), minlength=len(distinct))
        return roc_from_counts(distinct, matches, totals - matches)

    def __repr__(self) -> str:
        return (
            f"Roc(same_pairs={self.same_pairs}, different_pairs={self.different_pairs}, "
            f"eer={self.eer:.4g})"
        )

    @property
    def same_pairs(self) -> int:
        """The number of same-class pairs."""
        return int(self.true_accepts[-1])

    @property
    def different_pairs(self) -> int:
        """The number of different-class pairs."""
        return int(self.false_accepts[-1])

    @cached_property
    def tar(self) -> NDArray[np.float64]:
        """The true accept rate at each threshold, rising from 0 to 1."""
        return self.true_accepts / self.same_pairs

    @cached_property
    def far(self) -> NDArray[np.float64]:
        """The false accept rate at each threshold, rising from 0 to 1."""
        return self.false_accepts / self.different_pairs

    @cached_property
    def _crossing(self) -> int:
        """The first point with ``FAR >= 1 - TAR``. It is never point 0."""
        return int((self.far + self.tar).searchsorted(1.0))

    @property
    def eer(self) -> float:
        """The equal error rate: where the curve, joined by lines, has ``FAR = 1 - TAR``."""
        around = slice(self._crossing - 1, self._crossing + 1)
        return float(np.interp(1.0, self.far[around] + self.tar[around], self.far[around]))

    @property
    def eer_threshold(self) -> float:
        """The highest threshold at which false accepts are as likely as false rejects, or more."""
        return float(self.thresholds[self._crossing])

    @property
    def auc(self) -> float:
        """The area under the curve."""
        return float(np.diff(self.far) @ (self.tar[1:] + self.tar[:-1]) / 2)

    def tar_at_far(self, far: float) -> float:
        """Return the best true accept rate of any threshold whose FAR is at most ``far``.

        Nothing is interpolated, so a real threshold reaches the result. A ``far`` below
        ``1 / different_pairs`` gives the same result as 0.
        """
        return float(self.tar[self._last_within(far)])

    def threshold_at_far(self, far: float) -> float:
        """Return the lowest threshold whose false accept rate is at most ``far``."""
        return float(self.thresholds[self._last_within(far)])

    def min_dcf(
        self, p_target: float = 0.01, *, miss_cost: float = 1.0, false_accept_cost: float = 1.0
    ) -> float:
        """Return NIST's normalised detection cost at the threshold where it is least.

        The cost is ``miss_cost p_target (1 - TAR) + false_accept_cost (1 - p_target) FAR``. It is
        divided by that of accepting all pairs or none, whichever is less, so it is at most 1.

        Args:
            p_target: The prior probability that a pair shows one class.
            miss_cost: The cost of rejecting such a pair.
            false_accept_cost: The cost of accepting another.
        """
        if not 0 < p_target < 1:
            raise ValueError(f"p_target must lie between 0 and 1, got {p_target}.")
        if not (0 < miss_cost < math.inf and 0 < false_accept_cost < math.inf):
            raise ValueError(f"Costs must be above 0, got {miss_cost} and {false_accept_cost}.")
        miss, accept = miss_cost * p_target, false_accept_cost * (1 - p_target)
        return float((miss * (1 - self.tar) + accept * self.far).min() / min(miss, accept))

    def _last_within(self, far: float) -> int:
        check_far(far)
        return int(self.far.searchsorted(far, side="right")) - 1

    def thinned(self, points: int = 1000) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return ``(far, tar)`` at up to ``points`` of the curve's points, even in log FAR."""
        rates = np.geomspace(0.5 / self.different_pairs, 1.0, points)
        kept = np.unique(self.far.searchsorted(rates, side="right") - 1)
        return self.far[kept], self.tar[kept]

    def angle_histograms(
        self, bins: int = 180
    ) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
        """Count the pairs by their angle, for a curve whose scores are cosines.

        Returns:
            The ``bins + 1`` edges from 0 to pi, in radians; the same-class pairs in each bin;
            and the different-class pairs in each bin.
        """
        cosines = self.thresholds[1:]
        if max(cosines[0], -cosines[-1]) > 1.001:
            raise ValueError(
                f"Angles need cosine scores, got scores from {cosines[-1]:g} to {cosines[0]:g}."
            )
        edges = np.linspace(0, math.pi, bins + 1)
        below_edge = np.arccos(cosines.clip(-1, 1)).searchsorted(edges)
        below_edge[-1] = len(cosines)  # the last bin includes pi
        return (
            edges,
            np.diff(self.true_accepts[below_edge]),
            np.diff(self.false_accepts[below_edge]),
        )


def check_far(far: float) -> None:
    """Refuse a false accept rate outside [0, 1]."""
    if not 0 <= far <= 1:
        raise ValueError(f"far must be a rate from 0 to 1, such as 0.001 for 0.1%, got {far}.")


def roc_from_counts(scores: NDArray, same: NDArray, different: NDArray) -> Roc:
    """Return the curve of rising, distinct ``scores`` and the pairs of each kind that have them."""
    if not same.any() or not different.any():
        raise ValueError(
            "Verification needs both same-class and different-class pairs, "
            f"got {same.sum()} and {different.sum()}."
        )
    # Filled in place: with millions of scores, fresh memory costs more than the sums.
    accepts = np.zeros((2, len(scores) + 1), dtype=np.int64)
    for counts, totals in zip((same, different), accepts, strict=True):
        counts[::-1].cumsum(out=totals[1:])
    return Roc(np.concatenate(([np.inf], scores[::-1])), *accepts)
