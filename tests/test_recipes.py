"""What other libraries' recipes hand a head: soft labels, mined rows, ramps and new classes."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses, miners
from support import assert_all_near, assert_near, batch_for, head_with, with_grads
from timm.data.mixup import mixup_target
from torch import nn

from largemargin import ArcFace, CosFace, LSoftmax, MarginHead, NormFace, SphereFace2


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("classes", [3, 200])
def test_mixups_probabilities_are_a_mix_with_smoothing(backend, smoothing, classes):
    head = MarginHead(6, classes, ArcFace(scale=8), backend=backend)
    twin = head_with(head.weight.detach(), head.margin, label_smoothing=smoothing)
    x, labels = batch_for(head)

    ours = with_grads(head(x, mixup_target(labels, classes, 0.7, smoothing)), x, head.weight)

    assert_all_near(ours, with_grads(twin(x, labels, mix=(labels.flip(0), 0.3)), x, twin.weight))


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("route", ["cpu", "gpu"])
def test_without_a_margin_soft_labels_are_pytorchs(request, classes, route):
    if route == "gpu":
        request.getfixturevalue("gpu_route")
    options = {"class_weight": torch.rand(classes), "label_smoothing": 0.1, "ignore_index": 0}
    head = MarginHead(6, classes, LSoftmax(1), **options)
    x, labels = batch_for(head)
    soft = mixup_target(labels, classes, torch.rand(9, 1), 0.2)

    expected = F.cross_entropy(x @ head.weight.T, soft, head.class_weight, label_smoothing=0.1)

    expected = with_grads(expected, x, head.weight)
    for _ in range(3):
        assert_all_near(with_grads(head(x, soft), x, head.weight), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("margin", [LSoftmax(), SphereFace2()], ids=str)
def test_one_hot_labels_are_labels(dtype, margin):
    head = MarginHead(6, 5, margin, reduction="none")
    x, labels = torch.randn(2, 3, 6), torch.randint(5, (2, 3))

    assert_near(head(x, F.one_hot(labels, 5).to(dtype)), head(x, labels))


@pytest.mark.parametrize("row", [[0.5, 0.3, 0.15, 0.05], [1.0, 1, 0, 0], [1.3, -0.1, -0.1, -0.1]])
def test_other_probabilities_are_refused(row):
    with pytest.raises(ValueError, match="at most two classes above an even floor"):
        MarginHead(6, 4)(torch.randn(1, 6), torch.tensor([row]))


def test_a_rows_weight_multiplies_its_loss(backend):
    head = MarginHead(6, 5, backend=backend)
    (x, labels), weights = batch_for(head), torch.rand(9, requires_grad=True)
    ours = with_grads(head(x, labels, sample_weight=weights), x, weights)

    head.reduction = "none"

    assert_all_near(ours, with_grads((head(x, labels) * weights).mean(), x, weights))


@pytest.mark.parametrize("miner", [miners.MultiSimilarityMiner(), miners.TripletMarginMiner()])
def test_the_head_stands_in_for_a_metric_learning_loss(miner):
    theirs, head = (
        losses.CosFaceLoss(4, 6, margin=0.35, scale=8),
        MarginHead(6, 4, CosFace(0.35, 8)),
    )
    head.load_state_dict({"weight": theirs.weight})
    x, labels = batch_for(head, 24)
    mined = miner(x, labels)
    nothing = tuple(rows[:0] for rows in mined)

    for indices in (mined, None):
        assert_near(head(x, labels, indices), theirs(x, labels, indices))
    assert_near(head(x, labels, mined, x, labels), theirs(x, labels, mined))
    # With nothing mined, every row counts, where the peer would use none.
    assert_near(head(x, labels, nothing), theirs(x, labels))
    with pytest.raises(ValueError, match="ref_emb"):
        head(x, labels, None, x.clone(), labels)


@pytest.mark.parametrize(
    ("ramp", "shares"),
    [
        ({"warmup_steps": 10, "warmup_delay": 5}, [0, 0, 0.1, 0.5, 1]),
        ({"warmup_delay": 6}, [0, 0, 1, 1, 1]),
        ({"warmup_steps": 10, "warmup_delay": 5, "warmup_start": 0.5}, [0.5, 0.5, 0.55, 0.75, 1]),
        (
            {"warmup_steps": 10, "warmup_delay": 5, "warmup_shape": "exp"},
            [0, 0, 0.49881, 0.96838, 1],
        ),
    ],
)
def test_a_ramp_has_its_delay_start_and_shape(ramp, shares):
    head = head_with(torch.eye(2), ArcFace(0.2, 1, **ramp))

    for step, share in zip([0, 5, 6, 10, 15], shares, strict=True):
        head.step.fill_(step)
        assert_near(head.logits(torch.eye(2)[1], torch.tensor(0))[0], -math.sin(0.2 * share))


def test_any_linear_layer_becomes_a_head(backend):
    linear, x, labels = nn.Linear(6, 300), torch.randn(9, 6), torch.randint(300, (9,))
    head, loaded = (
        MarginHead.from_linear(linear, LSoftmax(1), backend=backend),
        MarginHead(6, 300, bias=True),
    )
    loaded.load_state_dict(linear.state_dict())

    expected = with_grads(F.cross_entropy(linear(x), labels), *linear.parameters())

    assert_all_near(with_grads(head(x, labels), *head.parameters()), expected)
    assert_near(loaded(x), linear(x))
    assert torch.equal(head.predict(x).classes[:, 0], linear(x).argmax(1))


def test_a_learnt_scale_starts_at_the_margins_and_grows_when_rows_are_right():
    head = head_with(torch.eye(3), NormFace(4), learn_scale=True)
    assert head.scale == pytest.approx(4)

    head(torch.eye(3), torch.arange(3)).backward()
    torch.optim.SGD([head.scale_logit], 1e6).step()

    assert head.scale == pytest.approx(100)


def test_accuracy_counts_each_label_of_a_mix_by_its_share(backend):
    head = head_with(torch.eye(3), LSoftmax(), backend=backend)
    x = torch.tensor([[3.0, 2, 1], [1, 3, 2], [1, 2, 3]])

    head(x, torch.tensor([0, 0, 0]), mix=(torch.tensor([1, 1, 1]), 0.25))

    assert head.stats.accuracy == pytest.approx((0.75 + 0.25 + 0) / 3)


@pytest.mark.parametrize(("size", "keep"), [(8, None), (3, None), (4, [4, 0])])
def test_resize_keeps_what_was_learnt_of_the_classes_that_stay(size, keep):
    options = {"class_weight": torch.rand(5), "class_offset": torch.randn(5)}
    head = MarginHead(64, 5, ArcFace(scale=8), sub_centers=2, bias=True, **options)
    head.bias.data.normal_()
    x, kept = torch.randn(4, 64), keep or list(range(min(size, 5)))
    before = head(x)

    assert head.resize(size, keep) is head

    assert_near(head(x)[:, : len(kept)], before[:, kept])
    assert_near(
        head.class_weight, F.pad(options["class_weight"][kept], (0, size - len(kept)), value=1)
    )
    assert_near(head.class_offset, F.pad(options["class_offset"][kept], (0, size - len(kept))))
    head(x, torch.full((4,), size - 1)).backward()
    assert head.weight.norm(dim=1).min() > 0.5
    assert [parameter.grad.shape for parameter in head.parameters()] == [(2 * size, 64), (size,)]


@pytest.mark.parametrize(
    ("margin", "arguments", "name"),
    [(ArcFace(torch.zeros(5)), (6,), "the margin's m"), (ArcFace(), (6, [5]), "keep")],
)
def test_a_resize_that_is_refused_changes_nothing(margin, arguments, name):
    head = MarginHead(4, 5, margin)

    with pytest.raises(ValueError, match=f"^{name} must"):
        head.resize(*arguments)

    assert head(torch.randn(4)).shape == (5,)


@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace()], ids=str)
def test_class_means_give_a_head_that_is_right_before_training(margin):
    head, labels = MarginHead(32, 6, margin, sub_centers=2), torch.arange(50) % 5
    x = torch.randn(5, 32)[labels] + 0.3 * torch.randn(50, 32)
    absent = head.weight[-2:].clone()

    head.init_from_means(torch.cat([x, 100 * x[:1]]), F.pad(labels, (0, 1), value=-100))

    assert torch.equal(head(x).argmax(1), labels)
    assert torch.equal(head.weight[-2:], absent)
    assert (head.weight[0] != head.weight[1]).any()
