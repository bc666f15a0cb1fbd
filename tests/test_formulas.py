"""Each margin's label logit against its formula in plain angles, and against another library."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses
from support import assert_all_near, assert_near, batch_for, head_with, with_grads

from largemargin import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    ElasticFace,
    LSoftmax,
    MagFace,
    MarginHead,
    NormFace,
    SphereFace,
)

AXES = torch.eye(2, dtype=torch.float64)


def at_angles(angles, lengths=1.0):
    angles = torch.as_tensor(angles, dtype=torch.float64)
    x = torch.stack([angles.cos(), angles.sin()], 1) * torch.as_tensor(lengths).reshape(-1, 1)
    return x, torch.zeros(len(x), dtype=torch.long)


def targets(margin, angles, lengths=1.0, step=0):
    head = head_with(AXES, margin)
    head.step.fill_(step)
    return head.logits(*at_angles(angles, lengths))[:, 0].detach()


@pytest.mark.parametrize(
    ("margin", "angle", "expected"),
    [
        (LSoftmax(5, 0), 2.0, -math.cos(10) - 6),
        (NormFace(20), 1.0, 20 * math.cos(1)),
        (CosFace(scale=64), 1.0, 64 * (math.cos(1) - 0.35)),
        (ArcFace(scale=64), 1.0, 64 * math.cos(1.5)),
        (ArcFace(scale=64), 3.0, 64 * (math.cos(3) - 0.5 * math.sin(0.5))),
        (ArcFace(scale=64, easy_margin=True), 1.5, 64 * math.cos(2)),
        (ArcFace(scale=64, easy_margin=True), 1.6, 64 * math.cos(1.6)),
        (CombinedMargin(scale=64), 1.0, 64 * (math.cos(1.3) - 0.2)),
        (CombinedMargin(0.9, 0.4, 0.15, 64), 1.0, 64 * (math.cos(1.3) - 0.15)),
    ],
    ids=str,
)
def test_the_label_logit_follows_the_formula(margin, angle, expected):
    assert_near(targets(margin, [angle]), [expected], 1e-9)


@pytest.mark.parametrize(
    "margin",
    [
        *(LSoftmax(m, 0) for m in (2, 3, 4, 7)),
        *(ArcFace(m, 64) for m in (0.1, 0.5, 1.5)),
        *(CombinedMargin(m1, 0.3, scale=64) for m1 in (0.9, 1, 1.35, 4)),
        AdaFace(scale=64, momentum=0),
        MagFace(scale=64),
    ],
    ids=str,
)
def test_the_label_logit_never_rises_with_the_angle(margin):
    assert targets(margin, torch.linspace(0, math.pi, 2001).double()).diff().max() < 1e-9


def test_adaface_reads_quality_from_running_norms():
    head = head_with(AXES, AdaFace(scale=64, h=1, momentum=0.5))
    head.margin_state.copy_(torch.tensor([10.0, 0]))

    logits = head.logits(*at_angles([1.0] * 3, [8.0, 10, 12]))
    logits.sum().backward()

    # The batch has mean 10 and deviation 2, so the qualities are -1, 0 and 1.
    expected = [math.cos(1.4), math.cos(1) - 0.4, math.cos(0.6) - 0.8]
    assert_near(logits[:, 0] / 64, expected)
    assert_near(head.margin_state, [10, 1])


def test_magface_asks_more_of_long_features_and_rewards_them():
    head, batch = (
        head_with(AXES, MagFace(scale=64), reduction="none"),
        at_angles([1.0] * 3, [5.0, 60, 200]),
    )

    logits = head.logits(*batch)

    assert_near(logits[:, 0] / 64, [math.cos(1.4), math.cos(1.6), math.cos(1.8)])
    penalty = head(*batch) - F.cross_entropy(logits, batch[1], reduction="none")
    assert_near(penalty, [35 * (1 / a + a / 110**2) for a in (10, 60, 110)])


def test_elasticface_draws_normal_margins_in_training_only():
    margins = (targets(ElasticFace(scale=64), [1.0] * 5000) / 64).acos() - 1

    assert_near([margins.mean(), margins.std()], [0.5, 0.05], 0.002)
    in_eval = head_with(AXES, ElasticFace(scale=64)).eval().logits(*at_angles([1.0]))
    assert_near(in_eval[0, 0], 64 * math.cos(1.5))


def test_elasticface_plus_gives_the_furthest_rows_the_largest_margins():
    angles = torch.rand(50, dtype=torch.float64)

    margins = angles.cos() - targets(ElasticFace(scale=64, kind="cos", plus=True), angles) / 64

    assert torch.equal(margins.argsort(), angles.argsort())


def test_each_class_may_have_its_own_margin():
    head = head_with(AXES, CosFace(torch.tensor([0.125, 0.5]), scale=1))

    assert_near(head.logits(AXES, torch.tensor([0, 1])), [[0.875, 0], [0, 0.5]])


@pytest.mark.parametrize(("step", "m"), [(0, 0), (2, 0.1), (10, 0.5), (99, 0.5)])
def test_a_warm_up_grows_m_linearly(step, m):
    assert_near(
        targets(ArcFace(scale=64, warmup_steps=10), [1.0], step=step), [64 * math.cos(1 + m)]
    )


def test_a_detached_margin_has_the_margined_value_and_the_plain_slope():
    x, labels = at_angles([1.0], 2.0)
    head = head_with(AXES, ArcFace(scale=64, detach_margin=True))

    value, slope = with_grads(head.logits(x.requires_grad_(), labels)[0, 0], x)

    assert_near(value, 64 * math.cos(1.5))
    assert_near(slope, with_grads(head(x)[0, 0], x)[1])


@pytest.mark.parametrize(
    ("margin", "loss", "settings"),
    [
        (LSoftmax(3, anneal=0), losses.LargeMarginSoftmaxLoss, {"margin": 3}),
        (SphereFace(4, anneal=0), losses.SphereFaceLoss, {"margin": 4}),
        (NormFace(20), losses.NormalizedSoftmaxLoss, {"temperature": 1 / 20}),
        (CosFace(0.35, 64), losses.CosFaceLoss, {"margin": 0.35}),
        (ArcFace(0.5, 64), losses.ArcFaceLoss, {"margin": 0.5}),
        (ArcFace(0.3, 64), losses.SubCenterArcFaceLoss, {"margin": 0.3, "sub_centers": 3}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_agrees_with_pytorch_metric_learning(margin, loss, settings, backend):
    head = MarginHead(8, 11, margin, sub_centers=settings.get("sub_centers", 1), backend=backend)
    theirs = loss(num_classes=11, embedding_size=8, **settings)
    (weight,) = theirs.parameters()
    weight.data = head.weight.detach().double()
    x, labels = batch_for(head, 40)
    x.data[::2] *= -1  # Reach every segment of the curves.

    value, dx, dw = with_grads(theirs(x.double(), labels), x, weight)

    assert_all_near(with_grads(head(x, labels), x, head.weight), (value, dx, dw))
