"""The softmax layer on each of its routes, against PyTorch's in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_all_near, assert_near, with_grads

from largemargin import softmax, softmax_cross_entropy
from largemargin.ops.softmax import op

INF = torch.inf


@pytest.fixture(params=["plain", "large", "triton", "mended"])
def route(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(op, "_LARGE_CPU_ELEMENTS", 1)
    if request.param == "triton":
        for shape in ("_LONG_ROWS", "_STRIDED_ROWS"):
            monkeypatch.setattr(op, shape, (1, 1))
    if request.param in ("triton", "mended"):
        request.getfixturevalue("triton_device")
        monkeypatch.setattr(op, "suits_triton", lambda x: x.dtype != torch.float64)
    return request.param


@given(shape=st.lists(st.sampled_from([1, 2, 5, 21]), min_size=1, max_size=3), data=st.data())
def test_any_axis_and_layout_match_pytorch(route, shape, data):
    torch.manual_seed(0)
    order = data.draw(st.permutations(range(len(shape))))
    x = (10 * torch.randn(shape)).permute(order).requires_grad_()
    dim = data.draw(st.integers(-x.ndim, x.ndim - 1))
    labels = torch.randint(x.shape[dim], x.select(dim, 0).shape)
    labels.view(-1)[1::3] = -100
    reduction = data.draw(st.sampled_from(["mean", "sum", "none"]))
    rows = x.double().movedim(dim, -1).reshape(-1, x.shape[dim])
    loss = F.cross_entropy(rows, labels.flatten(), reduction=reduction)

    for ours, theirs in [
        (softmax(x, dim), x.double().softmax(dim)),
        (softmax_cross_entropy(x, labels, dim, reduction=reduction), loss),
    ]:
        upstream = torch.randn(ours.shape)
        expected = with_grads(theirs.view(ours.shape), x, upstream=upstream.double())
        assert_all_near(with_grads(ours, x, upstream=upstream), expected)


@pytest.mark.parametrize("shape", [(2, 5000), (1, 150, 40)], ids=["last-axis", "inner-axis"])
def test_more_classes_than_a_tile(route, shape):
    x = (5 * torch.randn(shape)).requires_grad_()
    upstream, labels = torch.randn(shape), torch.randint(shape[1], (shape[0], *shape[2:]))

    ours, theirs = (with_grads(f(x, 1), x, upstream=upstream) for f in (softmax, torch.softmax))
    assert_all_near(ours, theirs)
    assert_all_near(
        *(with_grads(f(x, labels), x) for f in (softmax_cross_entropy, F.cross_entropy))
    )


def test_huge_and_minus_infinite_inputs(route):
    x = torch.tensor([[3e38, 3e38, -3e38], [0, -INF, 0], [-INF, -INF, -INF]], requires_grad=True)

    p, grad = with_grads(softmax(x, 1), x, upstream=torch.tensor([[1.0, 0, 0]] * 3))
    assert p.tolist() == [[0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0, 0]]
    assert grad.tolist() == [[0.25, -0.25, 0], [0.25, 0, -0.25], [0, 0, 0]]

    losses = softmax_cross_entropy(x, torch.tensor([0, 0, 0]), reduction="none")
    losses, grad = with_grads(losses, x, upstream=torch.ones(3))
    assert losses.tolist() == pytest.approx([0.693147, 0.693147, INF])
    assert_near(grad, [[-0.5, 0.5, 0], [-0.5, 0, 0.5], [0, 0, 0]])
    assert_near(softmax_cross_entropy(x, torch.tensor([0, 0, -100])), 0.693147)


def test_nan_is_not_hidden(route):
    x = torch.tensor([[torch.nan, 1], [0, 0]])

    assert softmax(x, 1).isnan().any(1).tolist() == [True, False]
    assert softmax_cross_entropy(x, torch.tensor([1, 0])).isnan()


def test_second_derivatives_match_pytorchs(route):
    x, labels, weights = torch.randn(3, 4, requires_grad=True), torch.arange(3), torch.randn(3, 4)

    def curvature(probabilities, loss):
        value = (probabilities(x, 1) * weights).sum() + loss(x, labels)
        return with_grads(torch.autograd.grad(value, x, create_graph=True)[0].square().sum(), x)

    expected = curvature(torch.softmax, F.cross_entropy)
    assert_all_near(curvature(softmax, softmax_cross_entropy), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_logits_give_a_float32_loss(route, dtype):
    x, labels = torch.randn(6, 50).to(dtype).requires_grad_(), torch.arange(6)

    loss, grad = with_grads(softmax_cross_entropy(x, labels), x)

    assert (softmax(x).dtype, loss.dtype, grad.dtype) == (dtype, torch.float32, dtype)
    assert_near(loss, F.cross_entropy(x.double(), labels))


def test_it_compiles_to_one_graph():
    x, labels = torch.tensor([[0, -INF], [-INF, -INF], [1, 2]]), torch.tensor([0, -100, 1])

    def both(x):
        return softmax(x), softmax_cross_entropy(x, labels)

    assert_all_near(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.tensor([0, 3]),), r"labels must be in the range \[0, 2\]"),
        ((torch.tensor([0, 1, 2]),), "labels must have shape"),
        ((torch.tensor([0, 1]), 2), "dim must be an axis"),
        ((torch.tensor([0, 1]), 1, -100, "full"), "reduction must"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        softmax_cross_entropy(torch.zeros(2, 3), *arguments)
