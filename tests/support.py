"""Builders and comparisons that several test modules share."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from largemargin import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    ElasticFace,
    InverseDecay,
    LSoftmax,
    MagFace,
    Margin,
    MarginHead,
    NormFace,
    SphereFace,
)

CLASSES = 7


@dataclass(frozen=True)
class LinearAngle(Margin):
    """A user's own margin."""

    m: float = 0.3
    scale: float = 8.0

    def apply(self, target):
        return 1 - 2 * (target.angle + self.m) / math.pi


# For heads of CLASSES classes.
DETERMINISTIC_MARGINS = {
    "softmax": LSoftmax(1),
    "self-paced": LSoftmax(4),
    "decay": LSoftmax(3, InverseDecay(10, 0.5, 1, minimum=1)),
    "sphereface": SphereFace(2, anneal=0.5),
    "normface": NormFace(),
    "cosface": CosFace(torch.linspace(0.1, 0.4, CLASSES), scale=16),
    "arcface": ArcFace(scale=16),
    "easy-warm-up": ArcFace(torch.linspace(0.2, 0.6, CLASSES), 16, True, warmup_steps=5),
    "detached": ArcFace(scale=16, detach_margin=True),
    "combined": CombinedMargin(1.2, 0.2, 0.1, scale=16),
    "adaface": AdaFace(scale=16, momentum=0.5),
    "magface": MagFace(scale=16, min_norm=1, max_norm=6, regularizer=2),
    "own": LinearAngle(warmup_steps=3),
}
MARGINS = {
    **DETERMINISTIC_MARGINS,
    "elastic": ElasticFace(scale=16),
    "elastic-plus": ElasticFace(scale=16, kind="cos", plus=True),
}
every_margin = pytest.mark.parametrize("margin", MARGINS.values(), ids=MARGINS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def head_with(weight, margin, **options):
    weight = weight if isinstance(weight, torch.Tensor) else torch.tensor(weight).float()
    classes = len(weight) // options.get("sub_centers", 1)
    options.setdefault("dtype", weight.dtype)
    head = MarginHead(weight.shape[1], classes, margin, **options)
    with torch.no_grad():
        head.weight.copy_(weight)
    return head


def batch_for(head, rows=9):
    """Features that lean towards their class, so that self-paced margins are at work."""
    labels = torch.randint(head.num_classes, (rows,))
    centres = head.weight.detach()[labels * head.sub_centers]
    return (centres + 0.7 * torch.randn_like(centres)).requires_grad_(), labels


def loss_through_logits(head, features, labels):
    """The loss by PyTorch's own cross-entropy."""
    logits = head.logits(features, labels)
    return F.cross_entropy(
        logits.reshape(-1, head.num_classes),
        labels.flatten().long(),
        weight=head.class_weight,
        ignore_index=head.ignore_index,
        reduction=head.reduction,
        label_smoothing=head.label_smoothing,
    )


def with_grads(loss, *inputs, upstream=None):
    return loss.detach(), *torch.autograd.grad(loss, inputs, upstream)


def autocast(dtype):
    return torch.autocast(torch.empty(0).device.type, dtype, enabled=dtype is not None)


def assert_near(actual, expected, tolerance=1e-5):
    """Each value is within ``tolerance * max(1, |expected|)``."""
    actual = torch.as_tensor(actual).detach().double().cpu()
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    assert actual.shape == expected.shape
    allowed = tolerance * expected.abs().clamp_min(1)
    assert ((actual - expected).abs() <= allowed).all(), f"\n{actual}\nis not\n{expected}"


def assert_all_near(actuals, expecteds, tolerance=1e-5):
    for actual, expected in zip(actuals, expecteds, strict=True):
        assert_near(actual, expected, tolerance)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()
