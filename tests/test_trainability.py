"""A head that could not train is refused or made to, and large logits cost it no precision."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_near, assert_near, every_margin, head_with, with_grads
from torch import nn

from largemargin import AdaFace, ArcFace, LSoftmax, MagFace, Margin, MarginHead, NormFace


@dataclass(frozen=True)
class Shifted(Margin):
    m: float | torch.Tensor = 0.3
    scale: float = 16.0

    def apply(self, target):
        return target.cos - target.size("m")


@every_margin
def test_a_zero_weight_learns(margin):
    labels = torch.arange(70) % 7
    x = torch.randn(7, 16)[labels] + 0.3 * torch.randn(70, 16)
    head = head_with(torch.zeros(7, 16), margin)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01)

    for _ in range(30):
        optimizer.zero_grad()
        head(x, labels).backward()
        optimizer.step()

    assert (head(x).argmax(1) == labels).all()


def test_a_zero_row_has_the_gradient_of_a_linear_layers(backend):
    head = head_with(torch.zeros(5, 6), NormFace(4), backend=backend)
    x, labels, linear = torch.randn(9, 6), torch.randint(5, (9,)), torch.zeros(5, 6)

    expected = F.cross_entropy(4 * F.normalize(x) @ linear.requires_grad_().T, labels)

    assert_all_near(with_grads(head(x, labels), head.weight), with_grads(expected, linear))


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [(ArcFace, "m", 5), (AdaFace, "m", ()), (NormFace, "scale", ()), (Shifted, "m", 5)],
)
def test_a_parameter_as_a_setting_is_refused(kind, name, shape):
    with pytest.raises(TypeError, match=f"^{name} must be a constant"):
        kind(**{name: nn.Parameter(torch.rand(shape))})


@pytest.mark.parametrize("shape", [(7, 16), (20, 16), (10, 8), (160,)], ids=str)
def test_a_weight_of_another_shape_is_refused_by_every_call(shape):
    head, x, labels = MarginHead(16, 10), torch.randn(3, 16), torch.arange(3)
    head.weight = nn.Parameter(torch.randn(shape))

    for call in (head, head.predict, lambda x: head(x, labels), lambda x: head.logits(x, labels)):
        with pytest.raises(
            ValueError, match=rf"weight must have shape \(10, 16\).*got \({shape[0]}"
        ):
            call(x)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reduction", "avg"),
        ("label_smoothing", 2),
        ("sample_rate", 0),
        ("class_weight", torch.ones(2)),
        ("class_weight", -torch.ones(3)),
    ],
)
def test_a_bad_setting_is_refused_when_assigned_and_changes_nothing(name, value):
    head = MarginHead(4, 3)
    before = repr(head)

    with pytest.raises(ValueError, match=f"^{name} must"):
        setattr(head, name, value)

    assert repr(head) == before


def test_a_users_margins_are_values_too():
    first, same, other = (Shifted(torch.tensor([0.1, last])) for last in (0.3, 0.3, 0.4))

    assert first == same != other
    assert len({first, same, other}) == 2
    assert repr(first) == "Shifted(m=<2 classes>, scale=16.0)"


def test_magfaces_easy_margin_spares_rows_past_a_right_angle():
    angles = torch.tensor([1.0, 2.0])
    head = head_with(torch.eye(2), MagFace(min_m=0.45, easy_margin=True))

    logits = head.logits(10 * torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0]))

    assert_near(logits[:, 0], [64 * math.cos(1.45), 64 * math.cos(2)])


@pytest.mark.parametrize("offset", [1e4, -1e7])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("budget", [None, 2**12])
def test_an_offset_that_all_logits_share_changes_nothing(backend, offset, smoothing, budget):
    # Small integers, so that the logits are exact whatever the offset.
    weight, x = (torch.randint(-1, 2, (rows, 8)).float() for rows in (300, 16))
    weight[:, 0], labels = 1, torch.randint(300, (2, 16))
    options = {"label_smoothing": smoothing, "memory_budget": budget, "reduction": "none"}
    head = head_with(weight, LSoftmax(1), backend=backend, **options)

    def results(offset):
        features = x.index_fill(1, torch.tensor(0), offset).requires_grad_()
        losses = head(features, labels[0]), head(features, labels[0], mix=(labels[1], 0.3))
        (grad,) = torch.autograd.grad(sum(losses).sum(), features)
        return *losses, grad, head.predict(features, 3).probabilities, head.stats.plain_loss

    assert_all_near(results(offset), results(0))
