"""The threshold for "unknown", from how near each enrolled sample is to the other classes.

Leave a sample's class out of the gallery, and the sample is a stranger. Its best score over all
that remains is what `identify` would see, so the threshold rises as the gallery grows. A threshold
for single pairs would not, and would let most strangers in.

Scores count relative to what a class's own samples get. Where those are all alike, as packets of
one product are, a stranger can be very near and still stand out.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from largemargin.evaluation import OpenSet
from largemargin.gallery._segments import Segment, places_in

_FEWEST_CLASSES = 10
_PROBES = (1000, 10_000)
_COMPARISONS = 5 * 10**8
_SCORES_A_BLOCK = 2**22
_ROUNDING = 1e-6  # A product's last bits depend on the shape of its block.

_log = logging.getLogger(__name__)


class Calibration(NamedTuple):
    """What samples that posed as strangers scored.

    Attributes:
        scores: Each one's best cosine, less that class's `_own_scores`.
        classes: How many classes they are from.
        cosine: The mean cosine between two samples of one class.
    """

    scores: list[float]
    classes: int
    cosine: float

    def thresholds(self, means: np.ndarray, false_alarms: float) -> np.ndarray:
        """Return the lowest score that gets an answer, for each of some rows of class means."""
        # A copy of a class's mean is never a stranger, unless there is nothing to go by.
        offset = self._offset(false_alarms)
        highest = 1 - 10 * _ROUNDING if self.scores else math.inf
        return np.minimum(_own_scores(means, self.cosine) + offset, highest)

    def _offset(self, false_alarms: float) -> float:
        if not (count := len(self.scores)):
            _log.warning(
                "There is too little data to set a threshold, which takes two classes at least, so "
                "every answer is unknown. Enrol more classes, or give --threshold."
            )
            return math.inf
        needed = math.ceil(1 / false_alarms - 1e-9)
        if count < needed or self.classes < _FEWEST_CLASSES:
            _log.warning(
                "There is too little data to hold false alarms at %g: that takes %s samples in %s "
                "classes, and the threshold rests on %s in %s. More strangers may get an answer.",
                *(false_alarms, f"{needed:,}", _FEWEST_CLASSES, f"{count:,}", self.classes),
            )
        # Samples of one class score alike, so the share is only as certain as one measured on
        # as many samples as there are classes. Aim a standard error low.
        aim = false_alarms - math.sqrt(false_alarms * (1 - false_alarms) / self.classes)
        return OpenSet(np.empty(0), np.array(self.scores)).threshold_at(max(aim, 0)) + _ROUNDING


def calibrate(segments: Sequence[Segment], means: Sequence[Segment]) -> Calibration:
    """Search the whole gallery for up to 10,000 of its samples, each without its own class."""
    if not segments:
        return Calibration([], 0, 1.0)
    digests = np.sort(np.concatenate([segment.rows()["digest"].copy() for segment in segments]))
    count = min(len(digests), np.clip(_COMPARISONS // len(digests), *_PROBES))
    vectors, labels = [], []
    for segment in segments:  # The lowest digests are a random sample, whatever the rows' order.
        chosen = segment.rows()["digest"] <= digests[count - 1]
        vectors.append(segment.vectors()[chosen])
        labels.append(segment.rows()["label"][chosen])
    probes = torch.from_numpy(np.concatenate(vectors))
    names, classes = np.unique(np.concatenate(labels), return_inverse=True)
    classed = np.concatenate([segment.rows()[["size", "cosine"]] for segment in means])
    several = classed["cosine"][classed["size"] > 1]
    usual = float(several.mean()) if len(several) else 1.0
    best, expected = torch.full((2, len(probes)), -torch.inf)
    width = _SCORES_A_BLOCK // len(probes)
    for segment in means:
        places = places_in(names, segment.rows()["label"])
        own = torch.from_numpy(_own_scores(segment.rows(), usual)).float()
        for start in range(0, segment.length, width):
            cosines = probes @ torch.from_numpy(segment.vectors()[start : start + width]).T
            shared = np.flatnonzero(places[start : start + width] >= 0)
            rows, columns = np.nonzero(classes[:, None] == places[start + shared])
            cosines[rows, shared[columns]] = -torch.inf
            better = cosines.amax(1) > best  # Many times faster than `max`.
            best[better], found = cosines[better].max(1)
            expected[better] = own[start + found]
    scores = (best - expected)[best.isfinite()].sort().values
    return Calibration([round(score, 7) for score in scores.tolist()], len(names), usual)


def _own_scores(means: np.ndarray, usual: float) -> np.ndarray:
    """Return the cosine that one more sample of each class would have with its mean."""
    sizes = means["size"]
    # A small class says little about its own spread, and leans on that of the others.
    pair = (((sizes - 1) * means["cosine"] + usual) / sizes).clip(0, 1)
    return pair / np.sqrt(pair + (1 - pair) / sizes)
