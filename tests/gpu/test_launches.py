"""What makes a step quick on a GPU: few launches, no wait for the device, and aligned products."""

import pytest
import torch
from gpu_stand_in import Launches
from support import CLASSES, MARGINS, assert_all_near, autocast, batch_for, with_grads
from torch._dynamo.backends.common import aot_autograd

import largemargin as lm
from largemargin import AdaFace, ArcFace, LSoftmax, MarginHead
from largemargin.ops import gpu
from largemargin.ops.rivals.triton import plan
from largemargin.optim import SparseAdamW, clip_grad_norm_

pytestmark = pytest.mark.usefixtures("gpu_route")

BUILT_IN = ["NormFace", "CosFace", "ArcFace", "CombinedMargin", "AdaFace", "MagFace", "ElasticFace"]
EVERY = {
    **MARGINS,
    **{name: getattr(lm, name)() for name in ["SphereFace", *BUILT_IN]},
    "statistics-and-warm-up": AdaFace(torch.full((CLASSES,), 0.2), warmup_steps=5),
}


def launches_of(call):
    for _ in range(2):
        call()
    with Launches() as launches:
        call()
    return launches


def step_of(head, rows=9, cast=torch.bfloat16, mixed=False):
    x, labels = batch_for(head, rows)
    mix = (labels.flip(0), 0.3) if mixed else None

    def step():
        x.grad = head.weight.grad = None
        with autocast(cast):
            loss = head(x, labels, mix=mix)
        loss.backward()

    return step


@pytest.mark.parametrize("cast", [torch.bfloat16, None], ids=str)
@pytest.mark.parametrize("margin", EVERY.values(), ids=EVERY)
def test_a_step_is_at_most_16_launches_and_never_waits(margin, cast):
    # At this width a small card projects the weight's gradient in a launch of its own.
    head = MarginHead(500, CLASSES, margin, backend="triton")

    launches = launches_of(step_of(head, cast=cast))

    assert launches.names.count("replay") == 1
    assert len(launches.names) <= 16, launches.names
    assert launches.waits == []


@pytest.mark.parametrize(
    ("options", "step", "most"),
    [
        ({"sub_centers": 3}, {}, 14),
        ({"label_smoothing": 0.1}, {}, 14),
        ({"class_weight": torch.ones(300), "ignore_index": 0}, {}, 14),
        ({}, {"cast": torch.float16}, 15),
        ({}, {"mixed": True}, 17),
        ({"sample_rate": 0.1}, {}, 20),
        ({"sample_rate": 0.1, "sparse": True}, {}, 20),
        ({"dtype": torch.bfloat16}, {}, 22),
    ],
    ids=str,
)
def test_an_option_adds_few_launches_and_no_wait(options, step, most):
    head = MarginHead(32, 300, ArcFace(), backend="triton", **options)

    launches = launches_of(step_of(head, **step))

    assert len(launches.names) <= most, launches.names
    assert launches.waits == []


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16, None], ids=str)
@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace()], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "options"),
    [(1, 3, {}), (17, 301, {"memory_budget": 2**14}), (9, 13, {"sub_centers": 3})],
    ids=["kept", "in-runs", "sub-centres"],
)
def test_every_product_is_aligned_whatever_the_sizes(margin, cast, rows, width, options):
    head = MarginHead(width, 261, margin, backend="triton", **options)
    step = step_of(head, rows, cast)

    with Launches() as launches:
        step()
        with autocast(cast):
            head.predict(torch.randn(rows, width), 2)

    assert len(launches.products) >= 2
    for matrix in (matrix for product in launches.products for matrix in product):
        assert sorted(matrix.stride())[0] == 1
        assert max(matrix.stride()) % 8 == matrix.storage_offset() % 8 == 0


def test_predict_softmax_and_the_sparse_update_never_wait():
    head = MarginHead(16, 3000, ArcFace(), sample_rate=0.02, sparse=True)
    optimizer, (x, labels) = SparseAdamW(head.parameters()), batch_for(head)

    with Launches() as launches:
        for _ in range(2):
            head(x, labels).backward()
        clip_grad_norm_(head.parameters(), 1)
        optimizer.step()
        head.predict(x, 3)
        head.logits(x, labels)
        lm.softmax_cross_entropy(x, labels % 16).backward()
        head.stats_tensor()

    assert launches.waits == []


def test_a_small_softmax_is_pytorchs_and_one_more_launch():
    x, upstream = torch.randn(8, 10, requires_grad=True), torch.randn(8, 10)

    with Launches() as launches:
        lm.softmax(x, 1).backward(upstream)

    assert launches.names == ["_softmax", "mend_kernel", "_softmax_backward_data"]


@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace(scale=8)], ids=str)
@pytest.mark.parametrize(
    ("rows", "classes", "k", "options"),
    [(5, 3, 3, {}), (20, 2001, 3, {}), (9, 1300, 2, {"sub_centers": 2, "memory_budget": 2**20})],
    ids=["all", "best-tiles", "runs"],
)
def test_predict_is_the_top_of_the_softmax(margin, rows, classes, k, options):
    head, x = MarginHead(9, classes, margin, **options), torch.randn(rows, 9)
    x[0] = 5 * head.weight[-1].detach()  # In the last tile, which is not whole.

    found = head.predict(x, k)

    expected = head(x).softmax(1).topk(k)
    assert torch.equal(found.classes, expected.indices)
    assert_all_near(found.probabilities, expected.values)


@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace(scale=8)], ids=str)
@pytest.mark.parametrize(
    ("width", "cast", "options"),
    [
        (304, torch.bfloat16, {}),
        (45, torch.bfloat16, {"sub_centers": 2, "memory_budget": 2**17}),
        (48, torch.float16, {"label_smoothing": 0.1}),
    ],
    ids=str,
)
def test_a_large_cards_route_gives_a_small_cards_results(monkeypatch, margin, width, cast, options):
    head = MarginHead(width, 300, margin, backend="triton", **options)
    x, labels = batch_for(head, 130)
    card = gpu.card_of(x.device)
    if x.is_cuda and not card.has_descriptors:
        pytest.skip("needs a Hopper GPU, or none")

    def step():
        with autocast(cast):
            loss = head(x, labels)
        return with_grads(loss, x, head.weight)

    monkeypatch.setattr(plan, "_FEWEST_LOGITS_FOR_DESCRIPTORS", 0)
    results = []
    for shared, descriptors in [(16 * 1024, False), (227 * 1024, True)]:
        changed = card._replace(shared_memory=shared, has_descriptors=descriptors)
        monkeypatch.setattr(gpu, "card_of", lambda device, card=changed: card)
        with Launches() as launches:
            results.append(step())

    assert margin.normalize_weight <= ("projected_product_kernel" in launches.names)
    assert_all_near(*results, 1e-3)


@pytest.mark.parametrize("margin", EVERY.values(), ids=EVERY)
def test_the_compiler_is_left_no_work_on_whole_rows(margin):
    torch.compiler.reset()
    head, widths = MarginHead(37, CLASSES, margin), []

    def note_widths(graph, inputs):
        for node in graph.graph.nodes:
            if getattr(node.target, "namespace", "") == "aten" and not node.target.is_view:
                widths.extend(getattr(node.meta.get("val"), "shape", ()))
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=note_widths, bw_compiler=note_widths)
    torch.compile(head, fullgraph=True, backend=backend)(*batch_for(head)).backward()

    assert 9 in widths
    assert 37 not in widths


def test_compiled_logits_measure_their_labels_behind_an_op():
    torch.compiler.reset()
    head = MarginHead(6, CLASSES, ArcFace(scale=8))
    (x, labels), upstream = batch_for(head), torch.randn(9, CLASSES)
    compiled = torch.compile(head.logits, fullgraph=True, backend="aot_eager")

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = with_grads(compiled(x, labels), x, head.weight, upstream=upstream)

    assert_all_near(ours, with_grads(head.logits(x, labels), x, head.weight, upstream=upstream))
    assert "largemargin::measure_backward" in {event.name for event in profile.events()}


def test_without_a_c_compiler_triton_is_left_out(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    card = gpu.card_of(torch.empty(0).device)._replace(runs_triton=gpu._triton_builds())
    monkeypatch.setattr(gpu, "card_of", lambda device: card)
    head = MarginHead(6, CLASSES)

    launches = launches_of(lambda: (step_of(head)(), lm.softmax(torch.randn(3, 4))))

    assert not [name for name in launches.names if name.endswith("_kernel")]
    assert launches.waits == []
