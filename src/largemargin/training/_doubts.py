"""What a data set says of itself: each sample, as judged by the others."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from largemargin.evaluation import nearest
from largemargin.models import Whiten

_FOLDS = 5


class Verdicts(NamedTuple):
    """For each sample, the nearest class other than its label, and how much nearer that is.

    A lead is a difference of cosines, and negative where the label wins. It is minus infinity for
    a class's only sample, which nothing can vouch for or against.
    """

    rivals: Tensor
    leads: Tensor


def judge(features: Tensor, labels: Tensor) -> Verdicts:
    """Compare samples with the class means. No sample has a part in what it is judged by."""
    sizes = labels.bincount(minlength=2)
    folds = labels.argsort(stable=True).argsort() % _FOLDS
    rivals, leads = torch.empty_like(labels), torch.empty(len(labels))
    for fold in folds.unique():
        held = folds == fold
        whiten = Whiten(features.shape[1]).fit(features[~held], labels[~held])
        units = F.normalize(whiten(features))
        sums = units.new_zeros(len(sizes), units.shape[1]).index_add_(0, labels, units)
        units, own = units[held], labels[held]
        found = nearest(units, sums, k=2)
        other = (found.rows[:, :1] == own[:, None]).long()
        rivals[held] = found.rows.gather(1, other)[:, 0]
        leads[held] = found.cosines.gather(1, other)[:, 0]
        leads[held] -= F.cosine_similarity(units, sums[own] - units)
    return Verdicts(rivals, leads.where(sizes[labels] > 1, -torch.inf))
