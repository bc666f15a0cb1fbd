"""The step count and the statistics follow every backward pass, in any order of calls."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_all_near, assert_near, batch_for, with_grads
from torch.utils.checkpoint import checkpoint

from largemargin import AdaFace, ArcFace, CosFace, InverseDecay, LSoftmax, MarginHead
from largemargin.functional import margin_cross_entropy

MARGIN = AdaFace(scale=8, h=1, momentum=0.5, warmup_steps=6)
WRAPPERS = {
    "direct": lambda call, x: call(x),
    "checkpoint": lambda call, x: checkpoint(call, x, use_reentrant=False),
    "reentrant": lambda call, x: checkpoint(call, x, use_reentrant=True),
    "nested": lambda call, x: checkpoint(
        lambda x: checkpoint(call, x * 1, use_reentrant=True), x, use_reentrant=True
    ),
}
FORWARD = st.tuples(st.just("forward"), st.sampled_from(list(WRAPPERS)), st.booleans())
BACKWARD = st.tuples(st.just("backward"), st.lists(st.integers(0, 9), min_size=1, max_size=3))
OTHER = st.tuples(st.sampled_from(["train", "eval", "no_grad", "save", "load", "abandon"]))
ACTIONS = st.lists(st.one_of(FORWARD, FORWARD, BACKWARD, OTHER), min_size=6, max_size=25)


def after_batch(statistics, x):
    norms = x.detach().norm(dim=1)
    return (statistics + torch.stack([norms.mean(), norms.std()])) / 2


def follow(head, actions):
    """Do the actions, and hold the head to a count and a running mean that are kept by hand."""
    step, statistics, held = 0, MARGIN.initial_state(), []
    saved = (copy.deepcopy(head.state_dict()), step, statistics)
    for name, *details in actions:
        x, labels = batch_for(head)
        if name == "forward":
            wrapper, by_logits = details
            progress = {"step": step, "state": statistics, "training": head.training}
            weight = head.weight.detach()
            expected = margin_cross_entropy(x, weight, labels, MARGIN, backend="plain", **progress)

            def call(x, labels=labels, by_logits=by_logits):
                if by_logits:
                    return torch.nn.functional.cross_entropy(head.logits(x, labels), labels)
                return head(x, labels)

            loss = WRAPPERS[wrapper](call, x)
            assert_near(loss, expected)
            held.append((loss, x, with_grads(expected, x)[1], head.training))
        elif name == "backward" and held:
            chosen = sorted({index % len(held) for index in details[0]})
            calls = [held[index] for index in chosen]
            held = [call for index, call in enumerate(held) if index not in chosen]
            sum(loss for loss, *_ in calls).backward()
            step += any(was_training for *_, was_training in calls)
            for _, features, grad, was_training in calls:
                assert_near(features.grad, grad)
                statistics = after_batch(statistics, features) if was_training else statistics
        elif name in ("train", "eval"):
            head.train(name == "train")
        elif name == "no_grad":
            with torch.no_grad():
                head(x, labels)
        elif name == "abandon":
            held = held[1:]
        elif name == "save":
            torch.save(head.state_dict(), file := io.BytesIO())
            saved = (torch.load(io.BytesIO(file.getvalue())), step, statistics)
        elif name == "load":
            # Not the weight: autograd rightly refuses a held loss whose weight was written.
            head.load_state_dict({k: v for k, v in saved[0].items() if k != "weight"}, strict=False)
            step, statistics = saved[1:]
        assert head.step == step
        assert_near(head.margin_state, statistics)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@settings(max_examples=100)
@given(actions=ACTIONS)
def test_any_order_of_calls_follows_a_simple_model(actions):
    torch.manual_seed(0)
    follow(MarginHead(5, 4, MARGIN), actions)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@settings(max_examples=20)
@given(actions=ACTIONS)
def test_so_does_a_recorded_tail(gpu_route, actions):
    torch.manual_seed(0)
    follow(MarginHead(5, 4, MARGIN, backend="blocked"), actions)


@pytest.mark.parametrize("place", ["nowhere", "inside", "outside"])
def test_so_does_a_compiled_head_whose_calls_overlap(place):
    torch.compiler.reset()
    eager = MarginHead(5, 4, MARGIN)
    head, batches = copy.deepcopy(eager), [batch_for(eager) for _ in range(3)]

    def wrapped(call, here):
        return (lambda *batch: checkpoint(call, *batch, use_reentrant=False)) if here else call

    compiled = torch.compile(wrapped(head, place == "inside"), fullgraph=True, backend="aot_eager")
    results = []
    for call, module in ((wrapped(compiled, place == "outside"), head), (eager, eager)):
        first, second = (call(*batch) for batch in batches[:2])
        grads = [with_grads(second, batches[1][0])[1]]
        third = call(*batches[2])
        grads += [with_grads(first, batches[0][0])[1], with_grads(third, batches[2][0])[1]]
        results.append((*grads, module.margin_state, module.step))

    assert head.step == 3
    assert_all_near(*results)


def test_a_backward_pass_that_fails_is_forgotten():
    head = MarginHead(5, 4, MARGIN)
    x, labels = batch_for(head)

    def fail(grad):
        raise MemoryError

    doomed = x * 1
    doomed.register_hook(fail)
    with pytest.raises(MemoryError) as kept_alive:
        head(doomed, labels).backward()
    head(x, labels).backward()

    assert kept_alive.value is not None
    assert head.step == 1
    assert_near(head.margin_state, after_batch(MARGIN.initial_state(), x))


def test_a_recomputation_leaves_the_last_batchs_stats():
    head = MarginHead(5, 4)
    early = checkpoint(head, *batch_for(head), use_reentrant=True)
    head(*batch_for(head))
    stats = head.stats

    early.backward()

    assert head.stats == stats


DECAY = LSoftmax(4, InverseDecay(1000, 0.12, 1))


@pytest.mark.parametrize(
    ("first", "second", "step"),
    [
        (ArcFace(), CosFace(warmup_steps=10), 0),
        (AdaFace(), CosFace(warmup_steps=10), 0),
        (DECAY, CosFace(warmup_steps=10), 0),
        (CosFace(0.1, warmup_steps=10), CosFace(0.3, warmup_steps=10), 0),
        (AdaFace(), DECAY, 0),
        (CosFace(warmup_steps=10), CosFace(warmup_steps=10), 3),
        (DECAY, replace(DECAY, m=2), 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_new_schedule_starts_from_nothing_and_the_same_one_goes_on(first, second, step):
    head = MarginHead(5, 4, first)
    for _ in range(3):
        head(*batch_for(head)).backward()

    head.margin = second

    assert head.step == step
