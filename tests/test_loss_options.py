"""The loss options mean what they mean in `F.cross_entropy`, in any combination and shape."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_all_near,
    assert_near,
    batch_for,
    head_with,
    loss_through_logits,
    with_grads,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from largemargin import ArcFace, LSoftmax, MarginHead, SphereFace

MARGINS = st.sampled_from([LSoftmax(), LSoftmax(3, 1), SphereFace(2, 0), ArcFace(scale=4)])
# Either side of the kernels' tiles, which are 64 rows by 128 classes by 16 or 32 features.
ROWS = st.sampled_from([1, 2, 7, 64, 65])
WIDTHS = st.sampled_from([2, 5, 32, 33])
CLASSES = st.sampled_from([2, 3, 9, 127, 128, 129, 260])


def laid_out(tensor, layout):
    if layout == "strided":
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.t().contiguous().t() if layout == "transposed" else tensor


@settings(max_examples=60)
@given(data=st.data())
def test_any_options_shapes_and_strides_equal_the_cross_entropy_of_the_logits(backend, data):
    draw, layouts = data.draw, st.sampled_from(["plain", "strided", "transposed"])
    torch.manual_seed(0)
    rows, classes = draw(ROWS), draw(CLASSES)
    head = MarginHead(
        draw(WIDTHS),
        classes,
        draw(MARGINS),
        backend=backend,
        sub_centers=draw(st.sampled_from([1, 1, 3])),
        class_weight=torch.rand(classes) + 0.1 if draw(st.booleans()) else None,
        ignore_index=draw(st.sampled_from([-100, 1])),
        reduction=draw(st.sampled_from(["mean", "sum", "none"])),
        label_smoothing=draw(st.sampled_from([0, 0, 0.2, 1])),
        # From recomputing every block, through keeping some, to keeping all.
        memory_budget=draw(st.sampled_from([rows * 300, rows * 1000, None])),
    )
    head.weight.data = laid_out(head.weight.data, draw(layouts))
    x, labels = batch_for(head, rows)
    x, other = laid_out(x, draw(layouts)), labels.roll(1)
    other[::3] = labels[::3]
    if draw(st.booleans()):
        labels[1::4], other[2::4] = head.ignore_index, head.ignore_index
    labels[0] = other[0] = 0  # PyTorch's mean of nothing is NaN.
    share = draw(st.sampled_from([None, 0, 0.3, 1]))

    expected = loss_through_logits(head, x, labels)
    if share is not None:
        expected = expected.lerp(loss_through_logits(head, x, other), share)
    loss = head(x, laid_out(labels, draw(layouts)), mix=None if share is None else (other, share))

    upstream = torch.randn_like(expected)
    results = (with_grads(value, x, head.weight, upstream=upstream) for value in (loss, expected))
    assert_all_near(*results, 1e-4)


def test_each_row_may_have_its_own_mixup_share(backend):
    head = MarginHead(6, 5, ArcFace(scale=8), reduction="none", backend=backend)
    (x, labels), other, share = batch_for(head), torch.randint(5, (9,)), torch.rand(9)

    expected = (1 - share) * head(x, labels) + share * head(x, other)

    assert_near(head(x, labels, mix=(other, share)), expected)


def test_a_class_scores_as_its_best_sub_centre(backend):
    head = MarginHead(6, 5, LSoftmax(1), sub_centers=3, backend=backend)
    x, labels = batch_for(head)

    expected = F.cross_entropy((x @ head.weight.T).view(9, 5, 3).amax(2), labels)

    assert_all_near(*(with_grads(loss, x, head.weight) for loss in (head(x, labels), expected)))


def test_of_tied_sub_centres_the_first_learns(backend):
    # Small integers, so that rounding cannot break a tie.
    single = head_with(torch.randint(-2, 3, (5, 6)).float(), LSoftmax(2, anneal=1))
    twins = single.weight.repeat_interleave(2, 0)
    double = head_with(twins, single.margin, sub_centers=2, backend=backend)
    x, labels = torch.randint(-2, 3, (9, 6)) / 4, torch.randint(5, (9,))

    grad = with_grads(double(x, labels), double.weight)[1]

    assert_near(grad[::2], with_grads(single(x, labels), single.weight)[1])
    assert not grad[1::2].any()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.elements = max(self.elements, *sizes, 0)
        return result


@pytest.mark.parametrize("sub_centers", [1, 2])
def test_no_option_builds_the_whole_logits(sub_centers):
    options = {"class_weight": torch.rand(5000), "label_smoothing": 0.1, "memory_budget": 2**19}
    head = MarginHead(4, 5000, ArcFace(), sub_centers=sub_centers, **options)
    x, labels = batch_for(head, 200)

    with LargestTensor() as largest:
        head(x, labels, mix=(labels.flip(0), 0.3)).backward()
        head.predict(x, 5)

    assert head.weight.numel() <= largest.elements <= 2**19 // 4


@pytest.mark.parametrize("budget", [None, 2**10], ids=["kept", "recomputed"])
def test_a_confident_model_keeps_its_tiny_probabilities(budget):
    logits = torch.tensor([[0.0], [-1], [-40], [-80], [-500]])
    head = head_with(logits, LSoftmax(1), backend="blocked", memory_budget=budget)

    head(torch.ones(64, 1), torch.zeros(64, dtype=torch.long)).backward()

    expected = logits.double().softmax(0).float()
    torch.testing.assert_close(head.weight.grad[1:], expected[1:], rtol=1e-4, atol=0)


def test_nan_features_reach_the_loss_and_the_gradients(backend):
    head = MarginHead(6, 5, backend=backend)
    x, labels = batch_for(head)
    x.data[0, 0] = torch.nan

    loss, dx, dw = with_grads(head(x, labels), x, head.weight)

    assert loss.isnan()
    assert dx[0].isnan().all()
    assert dw.isnan().all()
