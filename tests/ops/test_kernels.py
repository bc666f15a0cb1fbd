"""The Triton back end's precision, and its code for real GPUs."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    CLASSES,
    assert_all_near,
    autocast,
    batch_for,
    every_margin,
    head_with,
    needs_gpu,
    relative_error,
    with_grads,
)

from largemargin import LSoftmax, MarginHead, NormFace


def pytorchs_loss(margin, x, weight, labels):
    if isinstance(margin, NormFace):
        x, weight = margin.scale * F.normalize(x), F.normalize(weight)
    return F.cross_entropy(F.linear(x, weight), labels, reduction="sum")


@pytest.mark.parametrize("margin", [LSoftmax(1), NormFace(64)], ids=["softmax", "normface"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("half_weight", [False, True], ids=["autocast", "half-weight"])
@pytest.mark.parametrize("budget", [None, 2**17], ids=["kept", "recomputed"])
def test_gradients_are_no_further_from_float64_than_pytorchs(
    triton_device, margin, dtype, half_weight, budget
):
    options = {"backend": "triton", "reduction": "sum", "memory_budget": budget}
    head = MarginHead(96, 700, margin, dtype=dtype if half_weight else None, **options)
    x = (3 * torch.randn(130, 96)).to(head.weight.dtype).requires_grad_()
    labels, wide = torch.randint(700, (130,)), [x.double(), head.weight.double()]
    exact = torch.autograd.grad(pytorchs_loss(margin, *wide, labels), wide)

    with autocast(None if half_weight else dtype):
        losses = head(x, labels), pytorchs_loss(margin, x, head.weight, labels)

    grads = [torch.autograd.grad(loss, (x, head.weight)) for loss in losses]
    for ours, theirs, expected in zip(*grads, exact, strict=True):
        assert relative_error(ours, expected) <= relative_error(theirs, expected)


@pytest.mark.parametrize("offset", [-200, -40, 60, 200])
def test_rows_whose_exponentials_do_not_fit_are_recomputed(triton_device, offset):
    weight = F.pad(torch.randn(300, 4), (0, 1), value=1)
    x = F.pad(torch.randn(70, 4), (0, 1))
    x[::9, -1] = offset
    labels, heads = torch.randint(300, (70,)), {}
    for backend in ("triton", "plain"):
        heads[backend] = head_with(weight, LSoftmax(1), backend=backend)

    x.requires_grad_()
    results = (with_grads(head(x, labels), x, head.weight) for head in heads.values())
    assert_all_near(*results, 1e-4)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_for_gpus_within_shared_memory_and_once_for_all_batch_sizes(capability):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")

    built = json.loads(subprocess.check_output([sys.executable, script, capability], env=env))

    assert len({kernel["name"] for kernel in built}) == (15 if capability == "80" else 14)
    assert [kernel for kernel in built if not kernel["fits"] or kernel["for_a_new_batch"]] == []
    # Without proof that its rows are aligned, a product would load them a value at a time.
    assert all(kernel["copies_ahead"] for kernel in built if kernel["has_product"])


@needs_gpu
@every_margin
def test_a_step_never_waits_for_the_gpu(triton_device, margin):
    head = MarginHead(64, CLASSES, margin, backend="triton")
    sampled = MarginHead(64, 50_000, sample_rate=0.1)
    x, labels = batch_for(head)
    copy.deepcopy(head)(x, labels).backward()

    torch.cuda.set_sync_debug_mode("error")
    try:
        with autocast(torch.bfloat16):
            loss = head(x, labels) + sampled(x, labels)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert head.weight.grad.isfinite().all()
