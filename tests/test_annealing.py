"""Lambda's three kinds, and a step count that nothing but training moves."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_near, assert_near, batch_for, head_with, with_grads
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from largemargin import AdaFace, ArcFace, InverseDecay, LSoftmax, MarginHead, SelfPaced
from largemargin.functional import margin_cross_entropy

DECAY = InverseDecay(1000, 0.12, 1, minimum=5)
FAST_DECAY = LSoftmax(4, InverseDecay(4, 1, 1))
stateful = pytest.mark.parametrize(
    "margin", [FAST_DECAY, AdaFace(momentum=0.5), ArcFace(warmup_steps=4)], ids=repr
)


def test_self_paced_blends_by_each_rows_confidence():
    head = head_with([(1, 0), (0, 1)], LSoftmax(4, SelfPaced(minimum=3)))
    x, labels = torch.tensor([(4.0, 3.0), (3.0, 4.0)], requires_grad=True), torch.tensor([0, 0])
    # With two classes, (C p - 1) / (C - 1) is tanh of half the lead. The second row has none.
    alpha = math.tanh(0.5) / 4
    sure = margin_cross_entropy(x[:1], head.weight, labels[:1], LSoftmax(4, 1 / alpha - 1))
    unsure = F.cross_entropy(x[1:] @ head.weight.T, labels[1:])

    ours = with_grads(head(x, labels), x, head.weight)

    assert_all_near(ours, with_grads((sure + unsure) / 2, x, head.weight))
    assert head.stats.margin_strength == pytest.approx(alpha / 2)


@pytest.mark.parametrize("anneal", [SelfPaced(), DECAY, 2.0])
def test_eval_mode_drops_an_annealed_margin_and_keeps_a_constant_one(anneal):
    head = MarginHead(5, 4, LSoftmax(4, anneal))
    x, labels = batch_for(head)
    plain, training = F.cross_entropy(x @ head.weight.T, labels), head(x, labels)

    assert training > plain
    assert_near(head.eval()(x, labels), training if anneal == 2.0 else plain)


def test_a_resumed_schedule_is_moved_by_training_alone():
    trained = MarginHead(2, 2, LSoftmax(4, DECAY))
    x, labels = batch_for(trained)
    for _ in range(99):
        trained(x, labels).backward()
    head = MarginHead(2, 2, LSoftmax(4, DECAY))
    head.load_state_dict(trained.state_dict())

    head.eval()(x, labels).backward()
    with torch.no_grad():
        head.train()(x, labels)
    head(x, labels)
    head(x).sum().backward()
    ours = with_grads(checkpoint(head, x, labels, use_reentrant=False), x, head.weight)

    assert head.stats.lambda_ == pytest.approx(76.92308)
    assert head.step == 100
    constant = head_with(head.weight.detach(), LSoftmax(4, 1000 / 13))
    assert_all_near(ours, with_grads(constant(x, labels), x, constant.weight))


@stateful
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_head_called_twice_changes_nothing(margin, reentrant, backend):
    plain = MarginHead(5, 4, margin, backend=backend)
    wrapped, results = copy.deepcopy(plain), []
    x, labels = batch_for(plain)

    def recomputed(*batch):
        return checkpoint(wrapped, *batch, use_reentrant=reentrant)

    for head, call in ((plain, plain), (wrapped, recomputed)):
        x.grad = None
        for _ in range(3):
            (call(x, labels) + call(x * 2, labels)).backward()
        results.append((x.grad, head.weight.grad, *head.state_dict().values()))

    assert wrapped.step == 3
    assert_all_near(*results)


def test_the_logits_count_as_a_step_too():
    head = MarginHead(5, 4, FAST_DECAY)

    head.logits(*batch_for(head)).sum().backward()

    assert head.step == 1


def test_half_precision_reaches_the_weight_alone():
    sizes = torch.tensor([0.123456, 0.234567])
    head = MarginHead(4, 2, AdaFace(sizes), class_weight=sizes).bfloat16()
    head.step.fill_(256)

    head(*batch_for(head)).backward()

    assert head.weight.dtype == torch.bfloat16
    assert head.step == 257
    assert torch.equal(head.class_weight, sizes)
    assert {buffer.dtype for buffer in head.buffers()} == {torch.int64, torch.float32}


def test_the_functional_form_takes_the_step_as_an_argument():
    head = MarginHead(5, 4, FAST_DECAY)
    x, labels = batch_for(head)
    head.step.fill_(7)

    assert margin_cross_entropy(x, head.weight, labels, FAST_DECAY, step=7) == head(x, labels)
    with pytest.raises(ValueError, match="step is required"):
        margin_cross_entropy(x, head.weight, labels, FAST_DECAY)
    with pytest.raises(ValueError, match="state is required"):
        margin_cross_entropy(x, head.weight, labels, AdaFace())


def test_a_result_that_is_changed_in_place_still_counts():
    head = MarginHead(6, 5, LSoftmax(4, InverseDecay(8, 0.5, 1)), reduction="none")
    x, labels = torch.randn(2, 3, 6), torch.randint(5, (2, 3))

    head(x, labels).mul_(2).sum().backward()
    head.logits(x, labels).div_(2).sum().backward()

    assert head.step == 2


def test_a_scale_that_replaces_an_open_one_gives_the_papers_margin():
    assert replace(ArcFace(), scale=64) == ArcFace(0.5, 64, anneal=0)


def test_selective_checkpointing_may_keep_the_products(backend):
    head = MarginHead(6, 5, ArcFace(scale=8), backend=backend)
    x, labels = batch_for(head)
    keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    loss = checkpoint(head, x, labels, use_reentrant=False, context_fn=keeping)

    assert_all_near(with_grads(loss, x, head.weight), with_grads(head(x, labels), x, head.weight))
