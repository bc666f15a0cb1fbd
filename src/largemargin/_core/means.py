"""Starting classes at the means of their features."""

import torch
from torch import Tensor

from largemargin._core.module import HeadBase
from largemargin.ops.precision import working_dtype
from largemargin.ops.rivals.contract import rows_of
from largemargin.ops.rivals.geometry import scale_features, unit_rows

_START_SHARE = 0.05


@torch.no_grad()
def point_at_means(head: HeadBase, rows: Tensor, classes: Tensor, length: float) -> None:
    """`MarginHead.init_from_means`, for classes that count from the first that ``head`` holds."""
    weight, count = head.weight, head.sub_centers
    rows = scale_features(rows.to(working_dtype(rows, weight)), None if head.scale is None else 1.0)
    present, slots = classes.unique(return_inverse=True)
    sums = rows.new_zeros(len(present), head.in_features).index_add_(0, slots, rows)
    places = rows_of(present, count).flatten()
    # A little of the random start tells sub-centres apart, and classes with the same mean.
    start = _START_SHARE * unit_rows(weight[places].to(sums.dtype))
    directions = unit_rows(unit_rows(sums).repeat_interleave(count, 0) + start)
    weight[places] = (directions * (length or 1)).to(weight.dtype)
