"""One suite for every margin, a user's own included."""

import copy
import io

import pytest
import torch
from support import (
    CLASSES,
    assert_all_near,
    assert_near,
    autocast,
    batch_for,
    every_margin,
    loss_through_logits,
    relative_error,
    with_grads,
)

from largemargin import MagFace, MarginHead

pytestmark = every_margin


def under_way(margin, width=6, **options):
    head = MarginHead(width, CLASSES, margin, **options)
    head.step.fill_(2)  # Warm-ups have begun.
    return head


def step_of(loss_of, head, x, labels):
    """The loss and its gradients from a fixed seed, on a copy, so that no state moves."""
    head = copy.deepcopy(head)
    torch.manual_seed(1)
    return with_grads(loss_of(head, x, labels), x, head.weight)


def fused(head, x, labels):
    return head(x, labels)


def unfused(head, x, labels):
    loss, margin = loss_through_logits(head, x, labels), head.margin
    if isinstance(margin, MagFace):
        length = x.norm(dim=1).clamp(margin.min_norm, margin.max_norm)
        loss = loss + margin.regularizer * (1 / length + length / margin.max_norm**2).mean()
    return loss


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_the_fused_loss_is_the_cross_entropy_of_the_logits(margin, backend, training):
    head = under_way(margin, backend=backend).train(training)
    batch = batch_for(head)

    assert_all_near(step_of(fused, head, *batch), step_of(unfused, head, *batch))


def test_gradients_are_finite_at_the_poles_and_at_zero(margin, backend):
    head = under_way(margin, backend=backend)
    head.weight.data[3] = 0
    rows = head.weight.detach()
    x = torch.stack([3 * rows[0], -3 * rows[1], 0 * rows[2], rows[4], 0 * rows[2]])

    results = step_of(fused, head, x.requires_grad_(), torch.tensor([0, 1, 2, 3, 3]))

    assert all(result.abs().max() < 1000 for result in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_costs_only_the_products_precision(margin, backend, dtype):
    head = under_way(margin, 32, backend=backend)
    labels = torch.randint(CLASSES, (16,))
    x = torch.randn(16, 32).to(dtype).requires_grad_()
    exact = step_of(fused, head, x.detach().float().requires_grad_(), labels)

    def under_autocast(*arguments):
        with autocast(dtype):
            return fused(*arguments)

    results = step_of(under_autocast, head, x, labels)

    assert [result.dtype for result in results] == [torch.float32, dtype, torch.float32]
    assert all(relative_error(*pair) < 0.02 for pair in zip(results, exact, strict=True))


def test_one_compiled_graph_gives_eagers_results(margin):
    torch.compiler.reset()
    head = under_way(margin, backend="blocked")
    batch = batch_for(head)

    def compiled(head, x, labels):
        return torch.compile(head, fullgraph=True, backend="aot_eager")(x, labels)

    assert_all_near(step_of(compiled, head, *batch), step_of(fused, head, *batch))


def test_a_state_dict_from_mid_training_continues_bit_for_bit(margin, backend):
    head, file = MarginHead(6, CLASSES, margin, backend=backend), io.BytesIO()
    batches = [batch_for(head) for _ in range(4)]

    def train(head, batches):
        torch.manual_seed(1)
        for x, labels in batches:
            head.weight.data -= 0.1 * with_grads(head(x, labels), head.weight)[1]

    train(head, batches[:2])
    torch.save(head.state_dict(), file)
    resumed = MarginHead(6, CLASSES, margin, backend=backend)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(head, batches[2:])
    train(resumed, batches[2:])

    assert torch.equal(resumed.weight, head.weight)


def test_the_margin_changes_the_labels_logit_alone(margin):
    head = under_way(margin)
    x, labels = batch_for(head)
    column = labels.unsqueeze(1)

    assert_near(head.logits(x, labels).scatter(1, column, 0), head(x).scatter(1, column, 0))
