"""Our own products of bfloat16, with a stand-in for their instruction where it is missing."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import autocast, batch_for, relative_error, with_grads

from largemargin import ArcFace, Curricular, LSoftmax, MarginHead
from largemargin.ops import cpu
from largemargin.ops.cpu import launch, panels
from largemargin.ops.rivals import panel_products
from largemargin.ops.rivals.panel_products import PanelProducts

sizes = st.integers(1, 70)


def integers(*shape):
    """Their products and sums are exact."""
    return torch.randint(-9, 10, shape).bfloat16()


def step_of(head, x, labels, dtype=torch.bfloat16):
    with autocast(dtype):
        loss = head(x, labels)
    return with_grads(loss, x, head.weight)


def add_products_by_halves(builder, sums, *operands):
    """A bfloat16 is the upper half of a float32. The instruction adds the upper pair first."""
    words = operands[0].type
    for move in (0, 16):
        moved = [builder.shl(pairs, words(move)) for pairs in operands]
        halves = [builder.bitcast(builder.and_(one, words(-(2**16))), sums.type) for one in moved]
        sums = builder.fadd(sums, builder.fmul(*halves))
    return sums


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(cpu, "has_panels", lambda: True)
    if not panels._may_use("avx512bf16"):
        monkeypatch.setattr(panels, "_add_products", add_products_by_halves)


@pytest.fixture(autouse=True)
def _always_shared(monkeypatch, set_threads):
    monkeypatch.setattr(launch, "_FEWEST_TO_SHARE", 1)
    monkeypatch.setattr(panel_products, "_FEWEST_ROWS", 0)
    set_threads(3)


@given(sizes, sizes, sizes)
def test_a_product_of_any_sizes_is_exact_and_stays_in_its_place(height, depth, width):
    left, right = integers(height, depth), integers(depth, width)
    memory = torch.full((height + 2, width), 0.5)

    PanelProducts().product(left, right, memory[1:-1])

    assert torch.equal(memory[1:-1], left.float() @ right.float())
    assert (memory[[0, -1]] == 0.5).all()


@given(st.integers(1, 1700), sizes, sizes)
def test_partial_products_of_any_sizes_add_up(depth, height, width):
    left, right = integers(depth, height), integers(depth, width)

    parts = PanelProducts().partial_products(left, right)

    assert torch.equal(parts.sum(0), left.float().T @ right.float())


def test_a_nan_stays_in_its_row_and_its_column():
    left, right = integers(23, 7), integers(7, 35)
    left[11, 0] = right[6, 33] = torch.nan

    out = PanelProducts().product(left, right, torch.empty(23, 35))

    assert torch.equal(out.isnan(), (left.float() @ right.float()).isnan())


def test_a_projected_product_is_the_gradient_through_normalising():
    values, right = integers(53, 19), integers(19, 45)
    weight, out = torch.randn(53, 45, dtype=torch.float64, requires_grad=True), torch.empty(53, 45)
    F.normalize(weight).backward(values.double() @ right.double())

    PanelProducts().projected_product(values, right, weight.detach().float(), out)

    assert relative_error(out, weight.grad) < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"margin": LSoftmax()},
        {"margin": LSoftmax(), "dtype": torch.bfloat16},
        {"margin": ArcFace(scale=64)},
        {"margin": ArcFace(scale=64), "dtype": torch.bfloat16},
        {"margin": ArcFace(scale=64), "memory_budget": 2**16},
        {"margin": ArcFace(scale=64), "sub_centers": 3, "memory_budget": 2**17},
        {"margin": ArcFace(scale=64), "label_smoothing": 0.1, "bias": True},
        {"margin": ArcFace(scale=64), "rivals": Curricular()},
    ],
    ids=str,
)
def test_a_step_is_as_exact_as_by_the_librarys_products(monkeypatch, options):
    head = MarginHead(45, 701, backend="blocked", **options)
    x, labels = batch_for(head, 37)
    exact = copy.deepcopy(head).double()
    expected = step_of(exact, x.detach().double().requires_grad_(), labels, None)

    ours = step_of(copy.deepcopy(head), x, labels)
    monkeypatch.setattr(cpu, "has_panels", lambda: False)
    theirs = step_of(head, x, labels)

    for one, other, right in zip(ours, theirs, expected, strict=True):
        assert relative_error(one, right) <= 1.05 * relative_error(other, right) + 1e-6


@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace()], ids=repr)
def test_an_empty_batch_has_no_gradient(margin):
    head = MarginHead(8, 50, margin, backend="blocked", reduction="sum")

    loss, _, grad = step_of(head, *batch_for(head, 0))

    assert loss == 0
    assert torch.equal(grad, torch.zeros(50, 8))


def test_they_are_left_alone_if_numba_compiles_for_any_processor():
    program = "from largemargin.ops import cpu; assert not cpu.has_panels()"

    subprocess.check_call(
        [sys.executable, "-c", program], env=os.environ | {"NUMBA_CPU_NAME": "generic"}
    )
