"""What makes the fused optimisers quick on a GPU: few launches, and few bytes moved."""

import copy

import pytest
import torch
from gpu_stand_in import Launches
from support import autocast, batch_for, relative_error

from largemargin import ArcFace, LSoftmax, MarginHead
from largemargin.optim import FusedAdamW, FusedSGD, SparseSGD, clip_grad_norm_

pytestmark = pytest.mark.usefixtures("gpu_route")


def step_of(head, optimizer, rows=16, passes=1, clip=False):
    x, labels = batch_for(head, rows)

    def step():
        optimizer.zero_grad()
        x.grad = None
        for _ in range(passes):
            with autocast(torch.bfloat16):
                loss = head(x, labels)
            loss.backward()
        if clip:
            clip_grad_norm_(head.parameters(), 0.1)
        optimizer.step()

    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [FusedSGD, FusedAdamW])
def test_the_update_is_one_product_and_one_kernel(kind, dtype):
    head = MarginHead(16, 100, ArcFace(), dtype=dtype)
    step = step_of(head, kind(head))
    step()
    step()

    with Launches() as launches:
        step()

    names = [name for name in launches.names if not name.startswith("_record_function")]
    assert names.count("mm") == 2
    assert names[-2:] == ["mm", "update_kernel"]
    assert len(names) <= 30, names
    assert launches.waits == []


@pytest.mark.parametrize(
    ("margin", "options", "loop"),
    [
        (LSoftmax(), {}, {}),
        (ArcFace(scale=64), {"memory_budget": 2**14}, {"passes": 2, "clip": True}),
        (ArcFace(scale=8), {"sub_centers": 2, "label_smoothing": 0.1}, {}),
        (ArcFace(scale=8), {"sample_rate": 0.3}, {"passes": 2, "clip": True}),
        (ArcFace(scale=8), {"backend": "blocked"}, {"passes": 2, "clip": True}),
    ],
    ids=["plain", "in-runs", "sub-centres", "sampled", "blocked"],
)
def test_a_loop_follows_pytorchs_optimiser_and_never_waits(margin, options, loop):
    first = MarginHead(13, 260, margin, **options)
    ours, theirs = copy.deepcopy(first), copy.deepcopy(first)
    optimizers = FusedSGD(ours, 0.1, 0.9), torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for head, optimizer in zip((ours, theirs), optimizers, strict=True):
        torch.manual_seed(1)
        step = step_of(head, optimizer, 8, **loop)
        with Launches() as launches:
            step()
        assert launches.waits == []

    assert relative_error(ours.weight - first.weight, theirs.weight - first.weight) < 1e-2


def test_repeated_rows_of_a_sparse_gradient_are_rounded_once():
    weight = torch.nn.Parameter(torch.zeros(5, 64, dtype=torch.bfloat16))
    rows, values = torch.tensor([[3, 1, 3, 3]]), torch.ones(4, 64, dtype=torch.bfloat16)
    weight.grad = torch.sparse_coo_tensor(rows, values, (5, 64), check_invariants=True)

    SparseSGD([weight], 0.5).step()

    assert weight.unique(dim=1).flatten().tolist() == [0, -0.5, 0, -1.5, 0]


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that the interpreter's kernels load and store."""
    from triton.runtime.interpreter import InterpreterBuilder

    if torch.cuda.is_available():
        pytest.skip("counts what Triton's interpreter does")
    addresses = []

    def counted(access, mask_place):
        def run(self, pointers, *rest):
            width = pointers.get_element_ty().primitive_bitwidth // 8
            addresses.append((pointers.data[rest[mask_place].data.astype(bool)], width))
            return access(self, pointers, *rest)

        return run

    for name, mask_place in [("create_masked_load", 0), ("create_masked_store", 1)]:
        access = counted(getattr(InterpreterBuilder, name), mask_place)
        monkeypatch.setattr(InterpreterBuilder, name, access)
    return addresses


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        # Stage the weight (4 + 2), score (2), keep the values (k), two products (2 k + 2 + 2),
        # and the update: the product (2), and the weight and its momentum, in and out (16).
        (torch.float32, 30),
        # The rows' lengths (2), score (2), the same products (4), and the update (2 + 8).
        (torch.bfloat16, 18),
    ],
    ids=str,
)
def test_a_step_moves_each_weight_as_few_times_as_planned(traffic, dtype, expected):
    rows, width, classes = 16, 64, 1024
    head = MarginHead(width, classes, ArcFace(scale=8), dtype=dtype)
    step = step_of(head, FusedSGD(head, 0.1, 0.9), rows)
    step()
    traffic.clear()

    with Launches() as launches:
        step()

    by_kernels = sum(len(places) * size for places, size in traffic)
    # cuBLAS takes both sides in bfloat16, and only the weight's product is large.
    by_products = sum(2 * x.numel() for product in launches.products for x in product)
    kept = 3 * 2 * rows / width
    moved = (by_kernels + by_products) / head.weight.numel() - kept
    assert expected <= moved < expected + 1.5
