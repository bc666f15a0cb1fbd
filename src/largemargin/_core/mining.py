"""pytorch-metric-learning's further arguments, which its trainers pass by position."""

from collections.abc import Sequence

import torch
from torch import Tensor


def mined_weights(
    features: Tensor,
    labels: Tensor,
    indices_tuple: Sequence[Tensor] | None,
    references: tuple[Tensor | None, Tensor | None],
    sample_weight: Tensor | None,
) -> Tensor | None:
    """Return ``sample_weight`` times how often each row was mined, relative to the most."""
    if any(
        x is not None and x is not own
        for x, own in zip(references, (features, labels), strict=True)
    ):
        raise ValueError(
            "ref_emb and ref_labels have no meaning for a classifier. Leave them None."
        )
    if indices_tuple is None:
        return sample_weight
    is_tuple = isinstance(indices_tuple, (tuple, list)) and len(indices_tuple) in (3, 4)
    if not (is_tuple and all(isinstance(rows, Tensor) for rows in indices_tuple)):
        raise TypeError(
            "The third argument must be a miner's tuple of 3 or 4 index tensors. Pass mix and "
            "sample_weight by name."
        )
    rows = torch.cat(list(indices_tuple))
    if not rows.numel():
        return sample_weight
    counts = torch.zeros(features.shape[:-1].numel(), device=rows.device)
    counts = counts.index_add(0, rows, counts.new_ones(rows.shape)).view(features.shape[:-1])
    return counts / counts.max() * (1 if sample_weight is None else sample_weight)
