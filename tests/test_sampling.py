"""A sampled step is the whole step on the batch's classes and random others."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_all_near, assert_near, batch_for, head_with, with_grads

from largemargin import ArcFace, LSoftmax, MarginHead
from largemargin._core.sample import sample_classes


@given(classes=st.integers(2, 60), data=st.data())
def test_a_sample_has_every_label_and_no_class_twice(classes, data):
    labels = data.draw(st.lists(st.integers(-1, classes - 1), max_size=classes - 1))
    size = data.draw(st.integers(len(labels) + 1, classes))

    sample = sample_classes(torch.tensor(labels, dtype=torch.long), classes, size).tolist()

    assert sample == sorted(set(sample))
    assert len(sample) == size
    assert set(labels) - {-1} <= set(sample) <= set(range(classes))


def test_the_other_classes_are_equally_likely():
    draws = torch.cat([sample_classes(torch.tensor([3, 3, 10]), 23, 7) for _ in range(2000)])

    expected = torch.full((23,), 5 / 21).index_fill(0, torch.tensor([3, 10]), 1)
    assert_near(draws.bincount() / 2000, expected, 0.035)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace(scale=8)], ids=str)
def test_a_sampled_step_is_a_whole_step_on_the_sample(margin, sparse, backend):
    weights, options = torch.rand(100), {"sub_centers": 2, "label_smoothing": 0.1}
    sampling = {"sample_rate": 0.2, "sparse": sparse, "backend": backend}
    head = MarginHead(6, 100, margin, class_weight=weights, **options, **sampling)
    x, labels = batch_for(head, 16)

    loss, dx, dw = with_grads(head(x, labels), x, head.weight)

    assert dw.is_sparse == sparse
    by_class = dw.to_dense().view(100, 2, 6)
    sample = by_class.flatten(1).any(1).nonzero().flatten()
    assert len(sample) == 20
    rows = head.weight.view(100, 2, 6)[sample].flatten(0, 1)
    small = head_with(rows, margin, class_weight=weights[sample], **options)
    expected = with_grads(small(x, torch.searchsorted(sample, labels)), x, small.weight)
    assert_all_near((loss, dx, by_class[sample].flatten(0, 1)), expected)


def test_evaluation_uses_every_class():
    head = MarginHead(6, 100, ArcFace(scale=64), sample_rate=0.1, sparse=True).eval()
    x, labels = batch_for(head)

    assert_near(head(x, labels), head_with(head.weight, ArcFace(scale=64))(x, labels))
