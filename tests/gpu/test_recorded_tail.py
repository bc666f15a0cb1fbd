"""A replayed tail is never stale: it gives what the plain ops give, whatever changes."""

import copy
import pickle
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from support import (
    CLASSES,
    assert_all_near,
    assert_near,
    batch_for,
    every_margin,
    needs_gpu,
    with_grads,
)
from torch.utils.checkpoint import checkpoint
from twins import Twins, step

from largemargin import (
    AdaFace,
    ArcFace,
    CosFace,
    ElasticFace,
    InverseDecay,
    LSoftmax,
    Margin,
    MarginHead,
)
from largemargin._core import recording
from largemargin.functional import margin_cross_entropy

pytestmark = pytest.mark.usefixtures("gpu_route")


@pytest.fixture
def twins(monkeypatch):
    # The back end has tests of its own, and the interpreter is slow.
    return partial(Twins, monkeypatch, backend="blocked")


@every_margin
def test_a_replay_equals_the_plain_ops_as_the_state_moves(twins, margin):
    assert twins(margin).compare(step, calls=5)


def assigning(name, value):
    return pytest.param(lambda head: setattr(head, name, value), id=f"{name}={value}"[:40])


@pytest.mark.parametrize(
    "change",
    [
        assigning("margin", CosFace(scale=8)),
        assigning("margin", AdaFace(torch.linspace(0, 0.4, CLASSES), 8, warmup_steps=9)),
        assigning("margin", AdaFace(torch.linspace(0.4, 0, CLASSES), 8, h=1, warmup_steps=9)),
        assigning("reduction", "sum"),
        assigning("reduction", "none"),
        assigning("label_smoothing", 0.3),
        assigning("ignore_index", 2),
        assigning("class_weight", None),
        pytest.param(lambda head: head.class_weight.data[::2].mul_(3), id="class_weight-in-place"),
        pytest.param(lambda head: head.eval(), id="eval"),
        pytest.param(lambda head: head.step.data.fill_(7), id="step"),
        pytest.param(lambda head: head.margin_state.data.fill_(1), id="statistics"),
        pytest.param(lambda head: head.double(), id="dtype"),
    ],
)
def test_a_change_between_calls_takes_effect(twins, change):
    margin = AdaFace(torch.linspace(0.4, 0, CLASSES), 8, warmup_steps=9)
    pair = twins(margin, class_weight=torch.rand(CLASSES), label_smoothing=0.1)
    assert pair.compare(step)

    pair.change(change)

    assert pair.compare(step)


def test_batch_sizes_and_mixing_may_alternate(twins):
    pair = twins(LSoftmax(4, InverseDecay(8, 0.5, 1)))

    def steps(head):
        return [result for call in [(9,), (4,), (9, True), (5,)] for result in step(head, *call)]

    assert pair.compare(steps)


@pytest.mark.parametrize("together", [True, False])
def test_two_calls_before_backward_keep_their_own_results(twins, together):
    def both(head):
        batches = batch_for(head), batch_for(head)
        losses, leaves = [head(*batch) for batch in batches], [x for x, _ in batches]
        losses[0] *= 2  # In place.
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        return *losses, *(x.grad for x in leaves)

    assert twins(AdaFace(scale=8, momentum=0.5, warmup_steps=9)).compare(both)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replay_may_be_checkpointed(twins, reentrant):
    def recomputed(head):
        x, labels = batch_for(head)
        (loss := checkpoint(head, x, labels, use_reentrant=reentrant)).backward()
        return loss, x.grad

    assert twins(ElasticFace(scale=8, warmup_steps=3)).compare(recomputed)


@pytest.mark.parametrize(
    "margin", [ElasticFace(scale=8), AdaFace(scale=8, warmup_steps=4)], ids=str
)
def test_a_small_head_keeps_its_second_derivative(twins, margin):
    pair = twins(margin)
    pair.change(lambda head: setattr(head, "backend", "auto"))

    def penalised(head):
        x, labels = batch_for(head)
        loss = head(x, labels)
        loss.backward(retain_graph=True)  # Moves the state on.
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return slope, *with_grads(slope.square().sum(), x, head.weight)

    assert pair.compare(penalised)


def test_inference_mode_and_training_may_follow_each_other(twins):
    pair = twins(ArcFace(scale=8))

    def loss_in(mode):
        def run(head):
            with mode():
                return [head(*batch_for(head))]

        return run

    for run in (loss_in(torch.inference_mode), loss_in(torch.no_grad), step):
        assert pair.compare(run)


SIZE, SETTINGS, OUTSIDE = 0.1, {"m": 0.1}, torch.tensor(0.1)


def helper(cos):
    return cos - SIZE


def own_margin(rule):
    @dataclass(frozen=True)
    class Own(Margin):
        scale: float = 8.0

        def apply(self, target):
            return rule(target)

    return Own()


@pytest.mark.parametrize(
    ("rule", "is_recorded"),
    [
        pytest.param(lambda target: helper(target.cos), True, id="global"),
        pytest.param(lambda target: target.cos - SETTINGS["m"], False, id="dict"),
        pytest.param(lambda target: target.cos - OUTSIDE, False, id="tensor"),
        pytest.param(lambda target: target.cos - target.cos.max().item(), False, id="waits"),
        pytest.param(
            lambda target: target.cos - target.cos[target.cos > 0].sum(), False, id="mask"
        ),
        pytest.param(lambda target: target.cos - target.cos @ target.cos, False, id="cuBLAS"),
        pytest.param(lambda target: target.cos - torch.rand_like(target.cos), False, id="random"),
    ],
)
def test_a_users_margin_follows_what_it_reads_outside(twins, monkeypatch, rule, is_recorded):
    pair = twins(own_margin(rule))
    assert pair.compare(step) == is_recorded

    monkeypatch.setitem(globals(), "SIZE", 0.4)
    monkeypatch.setitem(SETTINGS, "m", 0.4)
    OUTSIDE.add_(0.1)

    assert pair.compare(step) == is_recorded


def test_a_users_margin_may_train_a_tensor_of_its_own():
    size = torch.tensor(0.1, requires_grad=True)
    head = MarginHead(6, CLASSES, own_margin(lambda target: target.cos - size), backend="blocked")
    batch = batch_for(head)

    grads = [with_grads(head(*batch), size)[1] for _ in range(3)]

    assert grads[0] == grads[2] > 0


@pytest.mark.parametrize(("reduction", "is_recorded"), [("mean", True), ("none", False)])
def test_a_users_margin_may_tie_rows_together(twins, reduction, is_recorded):
    margin = own_margin(lambda target: target.cos - target.cos.max())

    assert twins(margin, reduction=reduction).compare(step) == is_recorded


def test_the_functional_form_takes_each_new_step_and_margin():
    head = MarginHead(6, CLASSES, backend="blocked")
    x, labels = batch_for(head)

    def loss(m, step, warmup_steps=10):
        margin = CosFace(m, 8, warmup_steps=warmup_steps)
        return margin_cross_entropy(x, head.weight, labels, margin, step=step, backend="blocked")

    for number in range(5):
        assert_near(loss(0.5, number), loss(0.05 * number, None, 0))
    assert len(recording._GRAPHS) == 1  # The margins that came only once were not recorded.


def test_graphs_are_few_and_no_part_of_a_head(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_GRAPHS", 2)
    monkeypatch.setattr(recording, "_CALLS_TO_EVICT", 4)
    head = MarginHead(6, CLASSES, backend="blocked")
    head(*batch_for(head, 7))
    size = len(pickle.dumps(head))

    for rows in (3, 3, 4, 4, 5, 5, 5, 5, 6, 6):
        step(head, rows)

    assert [key[-1][1] for key in recording._GRAPHS] == [(4,), (5,)]
    assert len(pickle.dumps(head)) < size + 500


def test_a_failed_recording_leaves_the_plain_ops(twins, monkeypatch):
    attempts = []

    def refuse(run, device):
        attempts.append(device)
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(recording, "capture", refuse)

    assert not twins(ElasticFace(scale=8)).compare(step, calls=5)
    assert len(attempts) == 1


def test_a_replay_refuses_a_label_out_of_range(gpu_route):
    if gpu_route == "cuda":
        pytest.skip("a device assert would end the process")
    head = MarginHead(6, CLASSES)
    x, labels = batch_for(head)
    for _ in range(2):
        head(x, labels)

    with pytest.raises(RuntimeError, match="labels must be in the range"):
        head(x, labels + CLASSES)


def test_a_replayed_sample_is_new_at_each_step():
    head = MarginHead(6, 400, sample_rate=0.1, backend="blocked")
    samples = set()

    for _ in range(4):
        x, labels = batch_for(head)
        rows = with_grads(head(x, labels), head.weight)[1].any(1).nonzero().flatten().tolist()
        assert len(rows) == 40
        assert set(labels.tolist()) <= set(rows)
        samples.add(tuple(rows))

    assert len(samples) == 4


@needs_gpu
def test_a_users_own_graph_of_a_step_is_exact_and_counts():
    head = MarginHead(6, CLASSES, AdaFace(scale=8, momentum=0.5, warmup_steps=9))
    x, labels = batch_for(head)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            with_grads(head(x, labels), x)
    torch.cuda.synchronize()
    twin = copy.deepcopy(head)
    with torch.cuda.graph(graph, stream=side):
        results = with_grads(head(x, labels), x)

    for _ in range(3):
        graph.replay()
        assert_all_near(results, with_grads(twin(x, labels), x))
    assert head.step == twin.step == 6
