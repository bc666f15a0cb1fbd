"""Every route of the CPU's products gives the product, and large heads repeat exactly."""

import pytest
import torch
from support import assert_all_near, batch_for, loss_through_logits, with_grads

from largemargin import ArcFace, MarginHead
from largemargin.ops import products


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def _each_library(request, monkeypatch):
    monkeypatch.setattr(products, "_ONEDNN_IS_FASTER", request.param)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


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
