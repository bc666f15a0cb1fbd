"""The ways in which margin heads break, each with an answer worked out independently."""

import math

import pytest
import torch
from support import (
    assert_all_near,
    assert_near,
    autocast,
    head_with,
    loss_through_logits,
    needs_gpu,
    with_grads,
)

from largemargin import ArcFace, CosFace, LSoftmax, MarginHead, SphereFace
from largemargin.functional import margin_cross_entropy
from largemargin.ops.rivals import blocks

PURE, ARC = LSoftmax(4, anneal=0), ArcFace(0.5, scale=4)
AXES, TRIO_WEIGHT = [(1, 0), (0, 1)], [(1, 0), (0, 1), (-1, 0)]
PAIR, TRIO = [(3, 4), (1, 2)], [(3, 4), (1, 2), (-2, 1)]
BASE = (9.784056, [(-1.026182, 3.215499)], [(5.783674, -10.75139), (2.999831, 3.999775)])
TRIO_LOSS, TRIO_GRAD = 4.514732, (-0.140989, -2.341568)


@pytest.fixture(params=["logits", "auto", "plain", "blocked", "triton", "compiled"])
def path(request):
    if request.param == "triton":
        request.getfixturevalue("triton_device")
    return request.param


@pytest.fixture
def build(path):
    """Return a function that makes a head, and a function that gives its loss on this path."""

    def build(margin=PURE, weight=AXES, **options):
        backend = {"logits": "auto", "compiled": "blocked"}.get(path, path)
        head = head_with(weight, margin, backend=backend, **options)
        if path == "logits":
            return head, lambda x, y: loss_through_logits(head, x, y)
        if path == "compiled":
            torch.compiler.reset()
            return head, torch.compile(head, fullgraph=True, backend="aot_eager")
        return head, head

    return build


@pytest.fixture
def step(build):
    def step(x, labels=(0,), margin=PURE, weight=AXES, *, x_dtype=torch.float32, cast=None, **kw):
        head, loss_of = build(margin, weight, **kw)
        x = torch.tensor(x, dtype=x_dtype, requires_grad=True)
        with autocast(cast):
            loss = loss_of(x, torch.tensor(labels))
        return with_grads(loss, x, head.weight)

    return step


def test_base_case(step):
    assert_all_near(step([(3, 4)]), BASE)


@pytest.mark.parametrize(
    ("margin", "x", "loss", "dx"),
    [
        pytest.param(PURE, (1, 0), 0.313262, (-0.268941, 0.268941), id="pole-0"),
        pytest.param(PURE, (-1, 0), 7.000911, (-6.993623, 0.999089), id="pole-pi"),
        pytest.param(PURE, (1, 1), 2.499875, (0.649057, 1.566961), id="edge-1"),
        pytest.param(PURE, (0, 2), 8.000335, (0, 3.998659), id="edge-2"),
        pytest.param(PURE, (-1, 1), 8.071380, (-3.534430, 4.534117), id="edge-3"),
        pytest.param(ARC, (1, 0), 0.029449, (0, 0.116079), id="arc-pole-0"),
        pytest.param(ARC, (-1, 0), 4.965848, (0, 3.972112), id="arc-pole-pi"),
        pytest.param(ARC, (1, 1e-4), 0.029466, (-0.000017, 0.171839), id="cos-rounds-to-1"),
        pytest.param(PURE, (3e-15, 4e-15), math.log(2), (-0.51312, 1.60784), id="tiny"),
        pytest.param(LSoftmax(4, 5), (3, 4), 2.545667, (-0.925610, 1.261900), id="blend"),
    ],
)
def test_loss_and_gradient_are_exact_at_awkward_angles(step, margin, x, loss, dx):
    assert_all_near(step([x], margin=margin)[:2], (loss, [dx]))


@pytest.mark.parametrize(
    ("margin", "x", "weight", "loss"),
    [
        pytest.param(ARC, (-24, 7), AXES, 5.921536, id="past-pi-minus-m"),
        pytest.param(ARC, (3e-15, 4e-15), AXES, 2.697700, id="tiny"),
        pytest.param(CosFace(0.35, 64), (1, 0), [(1, 0), (3, 4)], 0.039953, id="no-cancellation"),
        pytest.param(PURE, (3, 4), [(2, 0), (0, 3)], 23.568, id="weight-norm-counts"),
        pytest.param(SphereFace(4, 0), (3, 4), [(2, 0), (0, 3)], 9.784056, id="weight-norm-not"),
        pytest.param(PURE, (3, 4), [(0, 0), (0, 1)], 4.018150, id="zero-target-row"),
        pytest.param(ARC, (3, 4), [(0, 0), (0, 0)], 2.054803, id="zero-unit-rows"),
    ],
)
def test_loss_is_exact_and_gradients_are_finite(step, margin, x, weight, loss):
    ours, *grads = step([x], margin=margin, weight=weight)

    assert_near(ours, loss)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("margin", "loss", "dx"),
    [
        (PURE, math.log(2), (0, 0.5)),
        (LSoftmax(1), math.log(2), (-0.5, 0.5)),
        (ARC, 2.054803, (0, 0)),
    ],
)
def test_zero_embedding(step, margin, loss, dx, dtype):
    assert_all_near(step([(0, 0)], margin=margin, x_dtype=dtype)[:2], (loss, [dx]))


def test_zero_rival_row_still_learns(step):
    loss, _, grad = step([(3, 4)], weight=[(1, 0), (0, 0)])

    assert_all_near((loss, grad[1]), (5.787072, (2.990799, 3.987732)))


def test_large_float16_features_do_not_overflow(step):
    loss, dx, _ = step([(3e4, 4e4)], x_dtype=torch.float16)

    assert loss.dtype == torch.float32
    assert_all_near((loss, dx), (97840, [(-1.02624, 3.21568)]), 1e-3)


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_features_leave_the_weight_in_float32(build, dtype, enabled):
    head, loss_of = build()
    x = torch.tensor([(3, 4)], dtype=dtype, requires_grad=True)

    with autocast(dtype if enabled else None):
        loss = loss_of(x, torch.tensor([0]))
    loss.backward()

    assert torch.equal(head.weight, torch.eye(2))
    assert {loss.dtype, head.weight.dtype, head.weight.grad.dtype} == {torch.float32}
    assert x.grad.dtype == dtype
    assert_all_near((loss, x.grad, head.weight.grad), BASE, 1e-2)
    torch.optim.Adam(head.parameters()).step()
    assert head.weight.isfinite().all()


def test_the_margin_is_not_computed_on_a_bfloat16_cosine(step):
    loss, dx, _ = step([(1, 0.03125)], margin=ARC, cast=torch.bfloat16)

    assert loss.item() == pytest.approx(0.035383, rel=0.01)
    assert dx[0].tolist() == pytest.approx([-0.00654, 0.20923], rel=0.01)


def test_loss_scaling_works_and_skips_an_overflow(build):
    head, loss_of = build()
    scaler = torch.amp.GradScaler(head.weight.device.type, init_scale=1024)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)

    def scaled_step(x):
        optimizer.zero_grad()
        with autocast(torch.float16):
            loss = loss_of(torch.tensor([x]), torch.tensor([0]))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    scaled_step((3.0, 4.0))
    assert_near(head.weight.grad, BASE[2], 1e-2)
    before = head.weight.detach().clone()
    scaled_step((math.inf, 4.0))
    assert torch.equal(head.weight, before)
    assert scaler.get_scale() == 512


def test_small_probabilities_reach_the_gradient_in_float16(build, path):
    # The interpreter would need minutes for 512 rows; each row's share is scaled to match.
    rows = 8 if path == "triton" and not torch.cuda.is_available() else 512
    head, loss_of = build(LSoftmax(1), torch.zeros(100_000, 2))

    with autocast(torch.float16):
        loss = loss_of(torch.tensor([(3.0, 4.0)] * rows), torch.zeros(rows).long())
    (loss * 2 * rows).backward()

    assert_near(loss, 11.512925)
    assert (head.weight.grad[1] / (2 * rows)).tolist() == pytest.approx([3e-5, 4e-5], rel=0.01)


def test_many_rows_are_not_summed_in_bfloat16(step):
    settings = {"dtype": torch.bfloat16, "reduction": "sum", "memory_budget": 1}

    *_, grad = step([(3, 4)] * 1024, [0] * 1024, x_dtype=torch.bfloat16, **settings)

    assert_near(grad, 1024 * torch.tensor(BASE[2]), 1e-2)


@pytest.mark.parametrize("bad", [2, -1])
def test_a_label_out_of_range_is_an_error(step, path, bad):
    if torch.empty(0).is_cuda:
        pytest.skip("a device assert would end the process")
    error, suffix = (RuntimeError, "") if path == "compiled" else (ValueError, f".*got {bad}")

    with pytest.raises(error, match=rf"labels must be in the range \[0, 1\]{suffix}"):
        step(PAIR, [0, bad])


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_any_integer_labels_will_do(build, dtype):
    _, loss_of = build()

    loss = loss_of(torch.tensor(PAIR).float(), torch.tensor([0, 1], dtype=dtype))

    assert_near(loss, (9.784056 + 1.805663) / 2)


@pytest.mark.parametrize("classes", [2, 200])
def test_ignored_rows_neither_count_nor_wrap_round(step, classes):
    weight = torch.cat([torch.eye(2), torch.randn(classes - 2, 2)])
    alone = step([(3, 4)], weight=weight)

    loss, dx, grad = step(PAIR, [0, -100], weight=weight)

    assert_all_near((loss, dx[:1], grad), alone)
    assert not dx[1].any()


@pytest.mark.parametrize("rows", [0, 2])
def test_the_mean_of_nothing_is_zero(build, path, rows):
    if path == "logits":
        pytest.skip("that mean is PyTorch's")
    head, loss_of = build()

    loss = loss_of(torch.ones(rows, 2, requires_grad=True), torch.full((rows,), -100))
    loss.backward()

    assert loss == 0
    assert torch.equal(head.weight.grad, torch.zeros(2, 2))


def test_changing_the_margin_leaves_nothing_stale(build):
    head, loss_of = build(LSoftmax(2, anneal=0))
    x, labels = torch.tensor([(3.0, 4.0)]), torch.tensor([0])
    loss_of(x, labels)

    with pytest.raises(AttributeError):
        head.margin.m = 4
    head.margin = PURE

    assert_near(loss_of(x, labels), BASE[0])


@pytest.mark.parametrize(("margin", "expected"), [(PURE, (3, 4)), (ARC, (2.4, 3.2))])
def test_logits_without_labels_have_no_margin(margin, expected):
    assert_near(head_with(AXES, margin)(torch.tensor([3.0, 4.0])), expected)


def test_each_row_has_its_own_upstream_gradient(build):
    head, loss_of = build(reduction="none")
    x = torch.tensor(PAIR, dtype=torch.float32, requires_grad=True)

    losses = loss_of(x, torch.tensor([0, 1]))
    losses.backward(torch.tensor([0.0, 2.0]))

    expected = ((9.784056, 1.805663), [(0, 0), (7.620686, -2.451518)], (1.671269, 3.342538))
    assert_all_near((losses, x.grad, head.weight.grad[0]), expected)


@pytest.mark.parametrize("size", [1, 30])  # At 30, the kernels rewrite what forward kept.
def test_backward_may_run_twice(build, size):
    head, loss_of = build()
    x, labels = torch.tensor([(3.0 * size, 4.0 * size)], requires_grad=True), torch.tensor([0])
    loss = loss_of(x, labels)

    loss.backward(retain_graph=True)
    first = x.grad.clone(), head.weight.grad.clone()
    loss.backward()

    assert torch.equal(x.grad, 2 * first[0])
    assert torch.equal(head.weight.grad, 2 * first[1])
    assert (x.tolist(), labels.tolist()) == ([[3 * size, 4 * size]], [0])
    assert torch.equal(head.weight, torch.eye(2))


@pytest.mark.parametrize("frozen", ["features", "weight", "both"])
def test_freezing_changes_no_result(build, frozen):
    head, loss_of = build()
    x = torch.tensor([(3.0, 4.0)], requires_grad=frozen != "features")
    head.weight.requires_grad_(frozen != "weight")

    with torch.set_grad_enabled(frozen != "both"):
        loss = loss_of(x, torch.tensor([0]))

    assert_near(loss, BASE[0])
    if frozen != "both":
        live, expected = (head.weight, BASE[2]) if frozen == "features" else (x, BASE[1])
        assert_near(with_grads(loss, live)[1], expected)


@pytest.mark.parametrize("block", [1, 2, 4])
def test_strides_and_ragged_blocks(backend, block, monkeypatch):
    monkeypatch.setattr(blocks, "block_classes", lambda *_: block)
    x, weight = (torch.tensor(rows).float().T.contiguous().T for rows in (TRIO, TRIO_WEIGHT))
    labels = torch.tensor([0, 9, 1, 9, 2])[::2]

    loss = margin_cross_entropy(x, weight.requires_grad_(), labels, PURE, backend=backend)

    assert_all_near((loss, with_grads(loss, weight)[1][2]), (TRIO_LOSS, TRIO_GRAD))


def test_a_block_without_a_rival_gives_no_nan(step):
    assert_all_near(step([(3, 4)], memory_budget=1), BASE)


def trio_loss(m, backend):
    inputs = [torch.tensor(rows).double().requires_grad_() for rows in (TRIO, TRIO_WEIGHT)]
    margin, labels = LSoftmax(m, anneal=0), torch.arange(3)
    return lambda x, w: margin_cross_entropy(x, w, labels, margin, backend=backend), inputs


@pytest.mark.parametrize("backend", ["auto", "plain", "blocked"])
@pytest.mark.parametrize("m", range(1, 7))
def test_gradcheck(m, backend):
    assert torch.autograd.gradcheck(*trio_loss(m, backend))


def test_second_derivatives_are_right_or_refused():
    assert torch.autograd.gradgradcheck(*trio_loss(4, "plain"))
    assert torch.autograd.gradgradcheck(*trio_loss(4, "auto"))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.gradgradcheck(*trio_loss(4, "blocked"))


@needs_gpu
def test_offsets_past_32_bits():
    classes = 2**22 + 1
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    head = MarginHead(512, classes, PURE, device="cuda")
    with torch.no_grad():
        head.weight.zero_()[-1, 0] = 1
    x = head.weight[-1].detach().repeat(1024, 1)

    with torch.autocast("cuda", torch.bfloat16):
        loss = head(x, torch.full((1024,), classes - 1, device="cuda"))
    loss.backward()

    assert_near(loss, 14.249239)
    assert_near(head.weight.grad[-1, 0], -1, 1e-2)
