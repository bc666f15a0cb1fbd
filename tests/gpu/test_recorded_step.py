"""A small head's whole call is one replay, which gives what the plain ops give."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu_stand_in import Launches
from support import (
    CLASSES,
    LinearAngle,
    assert_all_near,
    assert_near,
    autocast,
    batch_for,
    needs_gpu,
    relative_error,
    with_grads,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from twins import Twins, step

import largemargin as lm
from largemargin import AdaFace, ArcFace, LSoftmax, MarginHead
from largemargin._core import recorded_step, recording

pytestmark = pytest.mark.usefixtures("gpu_route")


@pytest.fixture
def twins(monkeypatch):
    return partial(Twins, monkeypatch)


def recorded(head, rows=9):
    for _ in range(2):
        step(head, rows)
    return head


@pytest.mark.parametrize(
    ("margin", "options"),
    [
        (LSoftmax(), {"bias": True, "reduction": "sum"}),
        (LinearAngle(warmup_steps=3), {"class_weight": torch.rand(CLASSES)}),
        (lm.ElasticFace(scale=8), {"sub_centers": 2, "label_smoothing": 0.1}),
        (AdaFace(scale=8), {"learn_scale": True, "class_offset": torch.rand(CLASSES)}),
        (ArcFace(scale=8), {"rivals": lm.Curricular(momentum=0.5)}),
        (ArcFace(torch.rand(CLASSES) / 2, 8), {"rivals": lm.InterTopK(2)}),
        (lm.SphereFace2(), {}),
    ],
    ids=["bias", "own", "random", "learnt-scale", "curricular", "top-k", "binary"],
)
def test_a_replay_equals_the_plain_ops_and_launches_no_kernel(twins, margin, options):
    pair = twins(margin, **options)

    assert pair.compare(partial(step, mixed=True))
    assert not [name for name in pair.launched if name.endswith("_kernel")]


def test_a_step_is_five_launches():
    head = recorded(MarginHead(6, CLASSES, ArcFace(scale=8)))
    (x, labels), one = batch_for(head), torch.ones(())

    with Launches() as launches:
        with_grads(head(x, labels), x, head.weight, upstream=one)

    assert launches.names == ["cat", "replay", "clone", "mul", "mul"]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda head: head.weight.data.neg_(), id="in-place"),
        pytest.param(lambda head: setattr(head.weight, "data", -head.weight), id="new-memory"),
        pytest.param(lambda head: setattr(head, "rivals", lm.InterClassFilter(0)), id="rule"),
    ],
)
def test_a_change_between_calls_takes_effect(twins, change):
    pair = twins(ArcFace(scale=8))
    assert pair.compare(step)

    pair.change(change)

    pair.compare(step, calls=1)


def test_gradients_outlive_later_replays(twins):
    def both(head):
        batches = batch_for(head), batch_for(head)
        losses, leaves = [head(*batch) for batch in batches], [x for x, _ in batches]
        first = with_grads(losses[1] * 3, leaves[1], head.weight)
        losses[0].backward(retain_graph=True)
        head(*batch_for(head))
        return *first, *with_grads(losses[0], leaves[0], head.weight)

    assert twins(LSoftmax()).compare(both, calls=2)


def test_a_loss_that_is_held_on_to_holds_no_gradient():
    head = recorded(MarginHead(6, CLASSES))
    (loss := head(*batch_for(head))).backward()

    assert all(graph._last_loan() is None for graph in recording._GRAPHS.values())
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replay_may_be_checkpointed(twins, reentrant):
    def recomputed(head):
        x, labels = batch_for(head)
        (loss := checkpoint(head, x, labels, use_reentrant=reentrant)).backward()
        return loss, x.grad, head.weight.grad

    assert twins(lm.ElasticFace(scale=8, warmup_steps=3)).compare(recomputed)


def test_a_scaled_loss_keeps_float16_gradients_from_underflowing():
    head = MarginHead(6, CLASSES, ArcFace(scale=8))
    (x, labels), tiny = batch_for(head), torch.full((9,), 2.0**-30)
    x = x.half()

    with autocast(torch.float16):
        loss, exact = head(x, labels, sample_weight=tiny), head(x, labels)

    assert relative_error(with_grads(loss * 2**30, x)[1], with_grads(exact, x)[1]) < 2e-3


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16, None], ids=str)
@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace(scale=8)], ids=str)
@pytest.mark.parametrize(("rows", "width", "classes"), [(1, 3, 2), (273, 35, 9), (17, 20, 611)])
def test_our_own_products_equal_the_librarys(margin, cast, rows, width, classes):
    head = MarginHead(width, classes, margin, bias=True)
    (x, labels), results = batch_for(head, rows), []

    for head.backend in ("auto", "triton"):
        with autocast(cast):
            loss = head(x, labels)
        results.append(with_grads(loss, x, *head.parameters()))

    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_predict_and_a_loss_without_gradients_are_replayed(twins):
    def infer(head):
        x, labels = batch_for(head)
        with torch.inference_mode():
            return head(x, labels), *head.predict(x.view(3, 3, 6), 2)

    pair = twins(ArcFace(scale=8), bias=True, learn_scale=True, reduction="none")

    assert pair.compare(infer)
    assert pair.launched.count("replay") == 2
    assert not [name for name in pair.launched if name.endswith("_kernel")]


def test_a_tangent_is_never_dropped_in_silence():
    head = MarginHead(6, CLASSES).requires_grad_(False)
    x, labels = batch_for(head)

    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        head(forward_ad.make_dual(x.detach(), torch.ones_like(x)), labels)


def test_graphs_share_a_bounded_room(monkeypatch):
    head = MarginHead(6, CLASSES).eval()
    monkeypatch.setattr(recorded_step, "default_budget", lambda weight: 20_000)

    with torch.no_grad():
        for rows in (9, 9, 8, 8, 7, 7, 99, 99):
            head(*batch_for(head, rows))

    whole = [key[3][1][0] for key in recording._GRAPHS if key[3][0] == "features"]
    assert whole == [9, 8]


@pytest.mark.parametrize("classes", [768, 1001])
def test_soft_labels_are_found_among_many_classes(classes):
    head = MarginHead(6, classes, backend="blocked")
    x, labels = batch_for(head)
    others = torch.arange(classes - 9, classes)
    soft = 0.9 * F.one_hot(labels, classes).float().lerp(F.one_hot(others).float(), 0.3)

    loss = head(x, soft + 0.1 / classes)

    head.label_smoothing = 0.1
    assert_near(loss, head(x, labels, mix=(others, 0.3)))


@needs_gpu
def test_a_graphs_memory_goes_with_the_weight():
    gc.collect()
    before = torch.cuda.memory_allocated()
    head = recorded(MarginHead(256, 20_000))
    assert recording._GRAPHS

    del head
    gc.collect()

    assert not recording._GRAPHS
    assert torch.cuda.memory_allocated() <= before


@needs_gpu
@pytest.mark.parametrize("cast", [torch.bfloat16, None], ids=str)
@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace()], ids=str)
def test_a_replay_repeats_a_first_call_bit_for_bit(margin, cast):
    head = MarginHead(200, 9001, margin)
    x, labels = torch.randn(255, 200, requires_grad=True), torch.randperm(9001)[:255]

    with autocast(cast):
        first, _, replayed = (with_grads(head(x, labels), x, head.weight) for _ in range(3))

    assert recording._GRAPHS
    assert all(map(torch.equal, first, replayed))


@needs_gpu
def test_a_head_may_be_replayed_on_two_streams():
    head, side = MarginHead(64, 5000, ArcFace(scale=8)), torch.cuda.Stream()
    batches, results = [batch_for(head, 200) for _ in range(8)], []
    plain = copy.deepcopy(head)
    plain.backend = "plain"
    torch.cuda.synchronize()

    for number, (x, labels) in enumerate(batches):
        with torch.cuda.stream(side if number % 2 else None):
            results.append(with_grads(head(x, labels), x))
    torch.cuda.synchronize()

    for (x, labels), result in zip(batches, results, strict=True):
        assert_all_near(result, with_grads(plain(x, labels), x))
