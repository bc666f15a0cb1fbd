"""The short cut for small heads on a CPU. Under autocast, the larger ones multiply in bfloat16."""

import pytest
import torch
from gpu_stand_in import Launches
from support import assert_all_near, assert_near, batch_for, relative_error, with_grads

from largemargin import ArcFace, CosFace, LSoftmax, MarginHead, NormFace, SphereFace
from largemargin.ops import products

WIDTH, CLASSES, ROWS = 200, 301, 75
MARGINS = [LSoftmax(1), LSoftmax(), SphereFace(anneal=1), NormFace(), CosFace(), ArcFace(scale=16)]
WEIGHTS = torch.linspace(0.5, 2, CLASSES)


def results_of(head, x, labels, backend):
    head.backend = backend
    with torch.autocast("cpu", torch.bfloat16, enabled=backend != "plain"):
        loss = head(x, labels)
    return with_grads(loss, x, *head.parameters())


@pytest.mark.parametrize("margin", MARGINS, ids=repr)
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": True}, {"label_smoothing": 0.1, "class_weight": WEIGHTS}],
    ids=", ".join,
)
@pytest.mark.parametrize("multiplied", [torch.bfloat16, torch.float32], ids=["native", "widened"])
def test_only_the_products_rounding_is_lost(monkeypatch, multiplied, margin, options):
    monkeypatch.setattr(products, "_LACKS_BFLOAT16", multiplied == torch.float32)
    monkeypatch.setattr(products, "_ONEDNN_IS_FASTER", False)
    head = MarginHead(WIDTH, CLASSES, margin, **options)
    x, labels = batch_for(head, ROWS)

    with Launches() as launches:
        results = results_of(head, x, labels, "auto")

    large = [result for *_, result in launches.products if result.ndim == 2]
    assert [result.dtype for result in large] == [multiplied] * 3
    for ours, exact in zip(results, results_of(head, x, labels, "plain"), strict=True):
        assert ours.dtype == torch.float32
        assert relative_error(ours, exact) < 0.005


@pytest.mark.parametrize("noise", [0.03, 0.002], ids=["close", "at the pole"])
def test_the_label_keeps_float32(noise):
    # The rivals are perpendicular to every feature, so all rounding would be the label's.
    head = MarginHead(WIDTH, CLASSES, ArcFace(1.0, scale=8))
    head.weight.data[0, 100:] = head.weight.data[1:, :100] = 0
    x = head.weight.detach()[:1] + noise * torch.randn(ROWS, WIDTH)
    x[:, 100:], labels = 0, torch.zeros(ROWS, dtype=torch.int64)

    ours, exact = (results_of(head, x.requires_grad_(), labels, b) for b in ("auto", "plain"))

    assert_near(ours[0], exact[0])
    assert relative_error(ours[1][:, :100], exact[1][:, :100]) < 1e-4
    assert relative_error(ours[2][0], exact[2][0]) < 1e-4


@pytest.mark.parametrize("margin", MARGINS, ids=repr)
def test_ignored_labels_and_zero_vectors_take_the_short_cut_too(margin):
    head = MarginHead(5, 7, margin, label_smoothing=0.1, ignore_index=3, bias=True)
    head.weight.data[1] = 0
    x, labels = torch.randn(5, 8).T.requires_grad_(), torch.tensor([0, 1, 3, 3, 6, 1, 2, 2])
    x.data[5:7] = 0

    with Launches() as launches:
        results = results_of(head, x, labels, "auto")

    assert not any(name.startswith(("exp", "amax")) for name in launches.names)
    assert_all_near(results, results_of(head, x, labels, "plain"))


def test_backward_can_be_mapped_over_gradients():
    head = MarginHead(4, 5, ArcFace(scale=8), reduction="none")
    x, labels = batch_for(head, 3)
    losses = head(x, labels)

    def pull_back(upstream):
        return torch.autograd.grad(losses, x, upstream, retain_graph=True)[0]

    assert_all_near(torch.vmap(pull_back)(torch.eye(3)), map(pull_back, torch.eye(3)))
