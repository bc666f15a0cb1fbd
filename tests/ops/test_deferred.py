"""A deferred gradient equals the dense one, and stays deferred through what a loop does to it."""

import copy
import pickle

import pytest
import torch
from support import autocast, relative_error

from largemargin import ArcFace, LSoftmax, MarginHead
from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.ops.deferred.readers import defer_while_alive
from largemargin.optim import FusedSGD

WIDTH, CLASSES = 16, 300
FUSED = pytest.mark.parametrize("backend", ["blocked", "triton"], indirect=True)


def twins(margin=None, **options):
    dense = MarginHead(WIDTH, CLASSES, margin or ArcFace(scale=8), **options)
    deferred = copy.deepcopy(dense)
    defer_while_alive(deferred, deferred.weight)
    return deferred, dense


def backward(heads, rows=12, dtype=None):
    """Give each head the same batch, and return the features' gradients."""
    x, labels, grads = torch.randn(rows, WIDTH), torch.randint(CLASSES, (rows,)), []
    labels[1] = labels[0]
    for head in heads:
        own = x.to(head.weight.dtype, copy=True).requires_grad_()
        with torch.random.fork_rng(), autocast(dtype):
            loss = head(own, labels.clone())
        loss.backward()
        grads.append(own.grad)
        own.detach().fill_(torch.nan)  # As a loader that fills the same buffer again.
    return grads


def assert_all_near(actuals, expecteds, tolerance):
    for actual, expected in zip(actuals, expecteds, strict=True):
        assert relative_error(actual, expected) < tolerance


def is_factored(head):
    grad = head.weight.grad
    return isinstance(grad, DeferredGradient) and grad.terms.dense is None


@FUSED
@pytest.mark.parametrize(
    ("margin", "dtype", "options"),
    [
        (LSoftmax(), None, {}),
        (ArcFace(scale=8), None, {}),
        (ArcFace(scale=8), None, {"sub_centers": 2, "label_smoothing": 0.1}),
        (ArcFace(scale=8), None, {"sample_rate": 0.2}),
        (ArcFace(scale=8), torch.bfloat16, {}),
        (ArcFace(scale=8), torch.float16, {}),
        (ArcFace(scale=64), None, {"dtype": torch.bfloat16}),
        (ArcFace(scale=8), None, {"dtype": torch.bfloat16, "label_smoothing": 0.1}),
    ],
)
def test_batches_of_any_size_add_up_to_the_dense_gradient(backend, margin, dtype, options):
    budget = 2**14 if dtype or "dtype" in options else 2**15  # Some values are kept.
    heads = twins(margin, backend=backend, memory_budget=budget, **options)
    tolerance = 2e-2 if dtype or "dtype" in options else 1e-5

    for rows in (12, 5):
        ours, theirs = backward(heads, rows, dtype)
        assert_all_near([ours], [theirs], tolerance)

    assert is_factored(heads[0])
    assert_all_near([heads[0].weight.grad.clone()], [heads[1].weight.grad], tolerance)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("order", [1, 2, "inf"])
def test_pytorchs_clipping_and_unscaling_leave_it_factored(foreach, order):
    heads, norms = twins(backend="blocked"), []
    backward(heads)
    for head in heads:
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        scaler.scale(torch.ones(()))
        scaler.unscale_(torch.optim.SGD(head.parameters()))
        head.weight.grad.data.div_(3)
        norms.append(torch.nn.utils.clip_grad_norm_(head.weight, 1e-3, order, foreach=foreach))
    backward(heads[::-1])

    assert is_factored(heads[0])
    assert_all_near([norms[0], heads[0].weight.grad], [norms[1], heads[1].weight.grad], 1e-5)


@pytest.mark.parametrize(
    "read",
    [
        lambda grad: grad * 2,
        lambda grad: grad[3:9].T,
        lambda grad: grad.norm(dim=0),
        lambda grad: grad.clamp_(-1e-3, 1e-3),
        lambda grad: torch.tensor(grad.tolist()),
        lambda grad: torch.from_numpy(grad.numpy()),
        lambda grad: pickle.loads(pickle.dumps(grad)),
        copy.deepcopy,
    ],
)
def test_any_other_reader_gets_the_dense_gradient(read):
    heads = twins(backend="blocked")
    backward(heads)

    assert_all_near(*([read(head.weight.grad), head.weight.grad] for head in heads), 1e-5)


@FUSED
def test_accumulated_passes_share_one_budget_and_one_staged_weight(backend):
    head, _ = twins(backend=backend, memory_budget=2**15)
    for _ in range(6):
        backward([head], dtype=torch.bfloat16)

    held = [term.factors for term in head.weight.grad.terms.terms]
    kept = [sum(each.saved[place].nbytes for place in each.KEPT) for each in held]
    assert len(held) == 6
    assert kept[0] == 0 < kept[-2]
    assert sum(kept) <= 2**15
    for place in held[0].OF_WEIGHT:
        assert len({each.saved[place].data_ptr() for each in held}) == 1


def test_many_small_batches_become_one_dense_gradient():
    heads = twins(backend="blocked")
    for _ in range(40):
        backward(heads)

    assert len(heads[0].weight.grad.terms.terms) <= CLASSES // (4 * 12)
    assert_all_near([heads[0].weight.grad], [heads[1].weight.grad], 1e-5)


@pytest.mark.parametrize("rate", [1.0, 0.2])
def test_autograd_grad_gives_an_ordinary_tensor(rate):
    head, _ = twins(backend="blocked", sample_rate=rate)

    (grad,) = torch.autograd.grad(head(torch.randn(4, WIDTH), torch.arange(4)), head.weight)

    assert type(grad) is torch.Tensor
    assert head.weight.grad is None


@pytest.mark.parametrize("budget", [None, 2**19], ids=["kept", "partly-kept"])
def test_large_blocks_of_rows_of_any_length_are_exact(budget):
    dense = MarginHead(WIDTH, 3000, ArcFace(scale=64), backend="blocked", memory_budget=budget)
    dense.weight.detach().mul_(10 ** torch.empty(3000, 1).uniform_(-6, 6))[5] = 0
    deferred = copy.deepcopy(dense)
    defer_while_alive(deferred, deferred.weight)

    ours, theirs = backward([deferred, dense], rows=64)

    lengths = dense.weight.detach().norm(dim=1, keepdim=True)
    grads = [head.weight.grad * lengths for head in (deferred, dense)]
    assert_all_near([ours, grads[0]], [theirs, grads[1]], 1e-5)


@pytest.mark.parametrize(
    ("classes", "dtype", "is_deferred"),
    [(20_000, torch.float32, False), (80_000, torch.float32, True), (20_000, torch.bfloat16, True)],
)
def test_a_cpu_writes_out_a_gradient_that_fits_its_cache(classes, dtype, is_deferred):
    head = MarginHead(64, classes, dtype=dtype)
    optimizer, before = FusedSGD(head, lr=1), head.weight.detach().clone()

    head(torch.randn(4, 64, dtype=dtype), torch.arange(4)).backward()

    assert (type(head.weight.grad) is not torch.Tensor) == is_deferred
    optimizer.step()
    assert not torch.equal(head.weight[:4], before[:4])
