"""Each class's mean direction, which a query is compared with.

It averages out what is peculiar to single photos, and so finds the right class more often than
the nearest photo does.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from largemargin.gallery import _segments as store
from largemargin.gallery._segments import Segment


def updated_means(
    means: Sequence[Segment], samples: Sequence[Segment], changed: np.ndarray, folder: Path
) -> list[Segment]:
    """Return the means, with those of the ``changed`` classes (sorted labels) made anew."""
    stale = [store.places_in(changed, segment.rows()["label"]) >= 0 for segment in means]
    means = store.without(means, stale)
    places = [store.places_in(changed, segment.rows()["label"]) for segment in samples]
    for start in range(0, len(changed) if samples else 0, store.MOST_ROWS):
        labels = changed[start : start + store.MOST_ROWS]
        sums = torch.zeros(len(labels), samples[0].vectors().shape[1])
        sizes = np.zeros(len(labels), dtype=np.int64)
        for segment, classes in zip(samples, places, strict=True):
            rows = np.flatnonzero((classes >= start) & (classes < start + len(labels)))
            own = classes[rows] - start
            sums.index_add_(0, torch.from_numpy(own), torch.from_numpy(segment.vectors()[rows]))
            sizes += np.bincount(own, minlength=len(labels))
        if (present := sizes > 0).any():
            # The squared length of a sum of unit vectors counts the cosine of every pair.
            cosines = (sums.square().sum(1).numpy() - sizes) / np.maximum(sizes * (sizes - 1), 1)
            entries = store.table(label=labels, size=sizes, cosine=cosines)[present]
            means = store.appended(means, folder, F.normalize(sums).numpy()[present], entries)
    return means
