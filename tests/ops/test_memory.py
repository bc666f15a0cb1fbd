"""A step reuses the last one's large buffers, but never one that is still in use."""

import gc
import weakref

import pytest
import torch
from support import batch_for, with_grads

from largemargin import MarginHead
from largemargin.ops import memory


def large_head():
    return MarginHead(128, 9001, backend="blocked")


def spare_of(head):
    return memory._SPARE[head.weight.untyped_storage()]


def test_a_dropped_gradients_memory_serves_the_next_step():
    head = large_head()
    head(*batch_for(head)).backward()
    address = head.weight.grad.data_ptr()
    assert "gradient" not in spare_of(head)  # Autograd took the buffer itself, and made no copy.

    head.zero_grad()
    assert "gradient" in spare_of(head)
    head(*batch_for(head)).backward()

    assert head.weight.grad.data_ptr() == address


def test_live_graphs_and_views_of_gradients_are_left_alone():
    head = large_head()
    first, second = (batch_for(head, 130) for _ in range(2))
    expected = with_grads(head(*first), head.weight)[1].clone()

    waiting = head(*first)
    rows = with_grads(head(*first), head.weight)[1][:100].numpy()
    for _ in range(2):
        with_grads(head(*second), head.weight)

    assert torch.equal(torch.from_numpy(rows), expected[:100])
    assert torch.equal(with_grads(waiting, head.weight)[1], expected)


def test_spare_memory_goes_with_the_head():
    head = large_head()
    with_grads(head(*batch_for(head, 130)), head.weight)
    buffers = [weakref.ref(buffer) for buffer in spare_of(head).values()]

    del head
    gc.collect()

    assert [buffer() for buffer in buffers] == [None, None]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_sampled_step_reuses_its_memory_and_leaves_nothing_stale(sparse, monkeypatch):
    head = MarginHead(128, 20_000, sample_rate=0.5, sparse=sparse, backend="blocked")
    batches = [batch_for(head, 130) for _ in range(3)]

    def accumulated(batches):
        head.zero_grad()
        torch.manual_seed(1)
        losses = [head(*batch) for batch in batches]
        for loss in losses:
            loss.backward()
        assert head.weight.grad.is_sparse == sparse
        return head.weight.grad.to_dense().clone()

    accumulated(batches[2:])
    reused = accumulated(batches[:2])
    assert {"sample", "of samples"} <= spare_of(head).keys()
    assert spare_of(head)["of samples"]
    monkeypatch.setattr(memory, "_LARGE_BYTES", 2**40)

    assert torch.equal(reused, accumulated(batches[:2]))
