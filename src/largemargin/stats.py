"""What a head reports about its last training batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["Stats"]


class Stats(NamedTuple):
    """Means over the last training batch's counted rows. All are NaN before the first batch.

    Attributes:
        margin_strength: The mean of ``alpha = 1 / (1 + lambda)``, times any warm-up: 0 is plain
            softmax and 1 is the whole margin.
        lambda_: The lambda that matches that strength; infinite at 0.
        plain_loss: The cross-entropy without margin, smoothing or class weights. It has
            any offsets and threshold rule; for SphereFace2, it is against the best rival alone.
        target_angle: The angle between a feature and its label's weight, in radians.
        feature_norm: The length of a feature, before any normalisation.
        accuracy: The share of rows whose label has the highest logit without the margin, among the
            classes that were scored.
    """

    margin_strength: float
    lambda_: float
    plain_loss: float
    target_angle: float
    feature_norm: float
    accuracy: float


class Record(NamedTuple):
    """Tensors that a step computes anyway, held until someone asks for `Stats`."""

    weights: Tensor | None  # Of each label; None if all count alike.
    strength: Tensor | float
    log_odds: Tensor
    cos: Tensor
    feature_norm: Tensor
    lead: Tensor  # Of the label's logit over the best rival's.


def summarize(record: Record | None, device: torch.device) -> Tensor:
    """Return the fields of `Stats` as one tensor, without waiting for the device."""
    device = device if record is None else record.cos.device
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if record is None:
        return torch.full((len(Stats._fields),), torch.nan, dtype=dtype, device=device)
    weights, strength, log_odds, cos, feature_norm, lead = record
    cos = cos.to(dtype)
    weights = torch.ones_like(cos) if weights is None else weights
    angle = cos.clamp(-1, 1).acos()
    rows = torch.stack(
        [torch.ones_like(cos) * strength, F.softplus(-log_odds), angle, feature_norm, lead > 0]
    )
    means = torch.where(weights > 0, rows * weights, 0).flatten(1).sum(1) / weights.sum(dtype=dtype)
    return torch.cat([means[:1], 1 / means[:1] - 1, means[1:]])
