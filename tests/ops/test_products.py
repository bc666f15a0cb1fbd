"""Every route of the CPU's products gives the product, and large heads repeat exactly."""

import pytest
import torch
from support import assert_all_near, batch_for, loss_through_logits, with_grads

from largemargin import ArcFace, MarginHead
from largemargin.ops import products


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def _each_library(request, monkeypatch, set_threads):
    monkeypatch.setattr(products, "_ONEDNN_IS_FASTER", request.param)
    set_threads(2)


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("rows", [1, 9, 70])
def test_linear_is_the_product(rows):
    left, right = torch.randn(257, rows).T.requires_grad_(), torch.randn(4001, 257).requires_grad_()
    upstream = torch.randn(rows, 4001)

    result = products.linear(left, right)

    assert result.is_contiguous()
    expected = with_grads(left.double() @ right.double().T, left, right, upstream=upstream.double())
    assert_all_near(with_grads(result, left, right, upstream=upstream), expected, 5e-4)


@pytest.mark.usefixtures("_each_library")
def test_a_head_of_several_full_blocks_is_right_and_repeats_bit_for_bit():
    head = MarginHead(130, 9001, ArcFace(scale=16), reduction="sum")
    x, labels = batch_for(head, 257)
    labels[::2] = 5

    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_grads(head(x, labels), x, head.weight) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)

    assert all(map(torch.equal, first, second))
    assert_all_near(first, with_grads(loss_through_logits(head, x, labels), x, head.weight), 1e-4)


@pytest.mark.parametrize("rows", [7, 3072, 3074], ids=["few", "for 2 or 3 threads", "for 2"])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_partial_products_take_every_row(set_threads, rows, threads):
    left, right = (torch.randint(-3, 4, (rows, width)).float() for width in (5, 9))
    set_threads(threads)

    assert torch.equal(products.partial_products(left, right).sum(0), left.T @ right)


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("lacks_bfloat16", [False, True])
def test_bfloat16_is_summed_in_float32_and_rounded_once(monkeypatch, lacks_bfloat16):
    monkeypatch.setattr(products, "_LACKS_BFLOAT16", lacks_bfloat16)
    left, right, upstream = (
        torch.randint(-30, 31, shape).bfloat16() for shape in [(70, 257), (301, 257), (70, 301)]
    )
    wide = [one.double().requires_grad_() for one in (left, right)]
    exact = with_grads(wide[0] @ wide[1].T, *wide, upstream=upstream.double())

    into = products.product(left, right.T, torch.empty(70, 301))
    result = products.linear(left.requires_grad_(), right.requires_grad_())

    assert torch.equal(into, exact[0].bfloat16().float())
    found = with_grads(result, left, right, upstream=upstream)
    torch.testing.assert_close(list(found), [one.bfloat16() for one in exact], rtol=0, atol=0)
