"""With nothing chosen by the user, no margin collapses or undoes what softmax would learn."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from largemargin import ArcFace, LSoftmax, MagFace, MarginHead, SelfPaced, SphereFace2
from largemargin.training._margins import _MARGINS

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4, fused=True),
    "adam": functools.partial(torch.optim.Adam, fused=True),
}


@functools.cache
def fit(margin, classes, optimizer):
    """Train a net on clusters that overlap, where a margin is cheapest to meet by collapsing.

    Returns the accuracy on new points, and the mean cosine between the clusters' class weights.
    """
    # Of 100,000 classes only ten have samples, so that a few steps can learn them.
    used, width, steps, rows = min(classes, 10), 8, *((120, 64) if classes <= 10 else (40, 16))
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(10, width, bias=False), nn.BatchNorm1d(width))
    head = MarginHead(width, classes, margin)
    rate = 0.1 if optimizer == "sgd" and classes <= 10 else 0.03
    solver = OPTIMIZERS[optimizer]([*net.parameters(), *head.parameters()], lr=rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(solver, steps)

    def draw(count):
        labels = torch.randint(used, (count,))
        distance = 1.5 if classes <= 10 else 4
        return net(torch.randn(count, 10) + distance * F.one_hot(labels, 10)), labels

    for _ in range(steps):
        solver.zero_grad()
        head(*draw(rows)).backward()
        solver.step()
        schedule.step()
    with torch.no_grad():
        features, labels = draw(2000)
        units = F.normalize(head.weight[:used])
        weights = units if margin.normalize_weight else head.weight[:used]
        accuracy = ((features @ weights.T).argmax(1) == labels).float().mean().item()
    return accuracy, ((units @ units.T).sum().item() - used) / (used * (used - 1))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("classes", [2, 10, 100_000])
@pytest.mark.parametrize("name", _MARGINS)
def test_no_default_margin_collapses(name, classes, optimizer):
    softmax, _ = fit(LSoftmax(1), classes, optimizer)

    accuracy, closeness = fit(_MARGINS[name](), classes, optimizer)

    assert accuracy > softmax - 0.05
    assert closeness < 0.8


def test_the_published_settings_do_collapse_on_that_task():
    accuracy, closeness = fit(ArcFace(0.5, 64), 10, "sgd")

    assert accuracy < fit(LSoftmax(1), 10, "sgd")[0] - 0.1
    assert closeness > 0.8


def test_open_settings_grow_with_the_classes_to_the_published_ones():
    chosen = [ArcFace().for_classes(count) for count in (2, 10, 1000, 10_000, 90_000, 10**7)]

    assert [margin.scale for margin in chosen] == sorted(margin.scale for margin in chosen)
    assert [margin.m for margin in chosen] == sorted(margin.m for margin in chosen)
    assert chosen[-2] == chosen[-1] == ArcFace(0.5, 64, anneal=SelfPaced(0))
    assert MagFace().for_classes(90_000) == MagFace(0.4, 0.8, 64, anneal=SelfPaced(0))
    assert SphereFace2().for_classes(90_000) == SphereFace2(0.2, 32)
    assert SphereFace2().for_classes(10) == SphereFace2(0.2, chosen[1].scale)


@pytest.mark.parametrize("classes", [2, 10, 1000, 100_000])
def test_the_open_scale_lets_a_model_be_sure(classes):
    # A feature on its class's weight, with every other weight at a right angle.
    scale = ArcFace().for_classes(classes).scale

    assert 1 / (1 + (classes - 1) * math.exp(-scale)) > 0.95


def test_the_default_margin_does_not_undo_fine_tuning_on_long_features():
    torch.manual_seed(0)
    truth, features = torch.randn(50, 16), torch.randn(8000, 16)
    labels = torch.multinomial((features @ truth.T).softmax(1), 1)[:, 0]
    features = F.pad(features, (0, 1), value=300)  # All angles are then near 90 degrees.
    trained = nn.Linear(17, 50, bias=False)
    trained.weight.data = F.pad(truth + 0.25 * torch.randn_like(truth), (0, 1))

    def held_out_loss(layer):
        return F.cross_entropy(layer(features[:2000]), labels[:2000]).item()

    batches = torch.randint(2000, 8000, (500, 128))

    def gain(margin):
        head = MarginHead.from_linear(trained, margin)
        optimizer = torch.optim.Adam(head.parameters(), lr=5e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for rows in batches:
            optimizer.zero_grad()
            head(features[rows], labels[rows]).backward()
            optimizer.step()
            schedule.step()
        return held_out_loss(trained) - held_out_loss(head)

    plain = gain(LSoftmax(1))
    assert gain(LSoftmax()) > 0.6 * plain > 0.05
    assert gain(LSoftmax(anneal=SelfPaced(cap=math.inf))) < 0.6 * plain
