"""Building a head, its calls beside the loss, and its errors."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, batch_for, every_margin, head_with, with_grads
from torch import nn

import largemargin as lm
from largemargin import AdaFace, ArcFace, InverseDecay, LSoftmax, MarginHead, NormFace
from largemargin.functional import margin_cross_entropy, margin_logits


def test_a_new_weight_is_he_initialised_from_the_seed():
    first = MarginHead(200, 300).weight
    torch.manual_seed(0)

    assert torch.equal(first, MarginHead(200, 300).weight)
    assert first.std().item() == pytest.approx(math.sqrt(2 / 200), rel=0.02)
    assert abs(first.mean()) < 0.002


def test_a_head_built_without_memory_is_whole_once_its_state_is_assigned():
    # As Hugging Face's `from_pretrained` loads a model.
    margin = AdaFace(torch.linspace(0.1, 0.4, 5))
    saved = MarginHead(4, 5, margin, class_weight=torch.rand(5))
    with torch.device("meta"):
        head = MarginHead(4, 5, margin, class_weight=torch.ones(5))
    x, labels = batch_for(saved)

    head.load_state_dict(saved.state_dict(), assign=True)

    assert torch.equal(head(x, labels), saved(x, labels))
    assert head.stats == saved.stats


def test_from_linear_predicts_as_the_layer_did_and_shares_nothing():
    linear, x = nn.Linear(6, 4, bias=False, dtype=torch.float64), torch.randn(3, 6).double()

    head = MarginHead.from_linear(linear, label_smoothing=0.1)

    assert torch.equal(head(x), linear(x))
    assert head.weight.data_ptr() != linear.weight.data_ptr()
    assert head.label_smoothing == 0.1


def test_stats_describe_the_counted_rows_of_the_last_training_batch(backend):
    head = head_with([[1, 0], [0, 1]], LSoftmax(4, anneal=3), backend=backend)
    assert all(math.isnan(value) for value in head.stats)

    head(torch.tensor([[3.0, 4], [0, 1], [9, 9]]), torch.tensor([0, 1, -100]))
    head.eval()(torch.randn(5, 2), torch.zeros(5, dtype=torch.long))

    plain = (math.log(1 + math.e) + math.log(1 + 1 / math.e)) / 2
    assert_near(head.stats, (0.25, 3, plain, math.acos(0.6) / 2, 3, 0.5))


def test_leading_dimensions_are_rows():
    head = MarginHead(6, 5, reduction="none")
    x, labels = torch.randn(2, 3, 6), torch.randint(5, (2, 3))
    rows = x.flatten(0, 1), labels.flatten()

    assert torch.equal(head(x, labels), head(*rows).view(2, 3))
    assert torch.equal(head.logits(x, labels), head.logits(*rows).view(2, 3, 5))
    assert torch.equal(head.predict(x, 2).classes, head.predict(rows[0], 2).classes.view(2, 3, 2))
    assert head(x[0, 0], labels[0, 0]).shape == ()


@pytest.mark.parametrize("margin", [LSoftmax(), ArcFace(scale=8)], ids=str)
@pytest.mark.parametrize(
    ("rows", "classes", "k", "sub_centers", "budget"),
    [(5, 3, 3, 1, None), (40, 4096, 5, 1, None), (9, 700, 300, 2, 2**14), (0, 9, 1, 1, None)],
    ids=["all", "runs", "blocks", "empty"],
)
def test_predict_is_the_top_of_the_softmax(margin, rows, classes, k, sub_centers, budget):
    options = {"sub_centers": sub_centers, "memory_budget": budget, "dtype": torch.float64}
    head, x = MarginHead(8, classes, margin, **options), torch.randn(rows, 8).double()

    found = head.predict(x, k)

    expected = head(x).softmax(1).topk(k)
    assert torch.equal(found.classes, expected.indices)
    assert_near(found.probabilities, expected.values, 1e-10)


def test_logits_are_the_same_without_grad():
    head, x = MarginHead(8, 5, ArcFace(), sub_centers=2), torch.randn(3, 8)
    head.weight.data[1] = 0
    with torch.no_grad():
        inferred = head(x)

    assert_near(inferred, head(x))


def test_dominant_centers_keeps_the_row_that_most_features_chose():
    weight = torch.tensor([[1.0, 0], [0, 5], [-1, 0], [0, -1]])
    head = head_with(weight, ArcFace(), sub_centers=2, label_smoothing=0.1)
    x = torch.tensor([[0.1, 1], [0.2, 1], [1, 0.5], [-1, -0.1]])

    reduced = head.dominant_centers(x, torch.tensor([0, 0, 0, 1]))

    assert torch.equal(reduced.weight, weight[[1, 2]])
    assert (reduced.sub_centers, reduced.label_smoothing, reduced.margin) == (1, 0.1, ArcFace())
    with pytest.raises(ValueError, match=r"missing, such as \[1\]"):
        head.dominant_centers(x[:3], torch.tensor([0, 0, 0]))


@every_margin
def test_the_functional_forms_equal_a_new_head(margin):
    head = MarginHead(6, 7, margin)
    x, labels = batch_for(head)
    progress = {"step": 0, "state": margin.initial_state()}

    def seeded(call, *arguments, **keywords):
        torch.manual_seed(1)
        return call(*arguments, **keywords)

    arguments = (x, head.weight, labels, margin)
    assert_near(seeded(margin_cross_entropy, *arguments, **progress), seeded(head, x, labels))
    assert_near(seeded(margin_logits, *arguments, **progress), seeded(head.logits, x, labels))
    assert torch.equal(margin_logits(x, head.weight, margin=margin), head(x))


def test_torch_func_differentiates_a_small_head():
    head = MarginHead(6, 7, ArcFace(scale=8))
    x, labels = batch_for(head)

    grad = torch.func.grad(margin_cross_entropy)(x, head.weight.detach(), labels, head.margin)

    assert_near(grad, with_grads(head(x, labels), x)[1])


def test_a_head_copies_and_pickles_in_mid_training():
    head = MarginHead(6, 5, AdaFace())
    x, labels = batch_for(head)
    head(x, labels).backward()

    for twin in (copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert torch.equal(twin(x, labels), head(x, labels))


def test_a_head_prints_what_differs_from_the_defaults():
    assert repr(MarginHead(4, 3, ArcFace(0.3, 64, warmup_steps=9), sub_centers=2)) == (
        "MarginHead(in_features=4, num_classes=3, margin=ArcFace(m=0.3, scale=64.0, "
        "easy_margin=False, warmup_steps=9), sub_centers=2)"
    )


def test_margins_are_values():
    sizes = torch.tensor([0.1, 0.2])

    assert len({ArcFace(sizes), ArcFace(sizes.clone()), ArcFace(), lm.CosFace(0.5)}) == 3


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: LSoftmax(2.5), "m"),
        (lambda: LSoftmax(0), "m"),
        (lambda: LSoftmax(-1), "m"),
        (lambda: LSoftmax(True), "m"),
        (lambda: LSoftmax(anneal=-1), "anneal"),
        (lambda: LSoftmax(anneal="slow"), "anneal"),
        (lambda: lm.SelfPaced(-1), "minimum"),
        (lambda: InverseDecay(1000, math.nan, 1), "gamma"),
        (lambda: NormFace(scale=0), "scale"),
        (lambda: ArcFace(28.6), "m"),
        (lambda: ArcFace(torch.tensor([0.1, -0.1])), "m"),
        (lambda: ArcFace(warmup_steps=-1), "warmup_steps"),
        (lambda: lm.CombinedMargin(m1=0), "m1"),
        (lambda: lm.MagFace(0.8, 0.4), "max_m"),
        (lambda: lm.ElasticFace(kind="sin"), "kind"),
        (lambda: MarginHead(0, 3), "in_features"),
        (lambda: MarginHead(4, 1), "num_classes"),
        (lambda: MarginHead(4, 3, ArcFace(torch.zeros(2))), "the margin's m"),
        (lambda: MarginHead(4, 3, sub_centers=0), "sub_centers"),
        (lambda: MarginHead(4, 3, class_weight=torch.ones(2)), "class_weight"),
        (lambda: MarginHead(4, 3, class_weight=-torch.ones(3)), "class_weight"),
        (lambda: MarginHead(4, 3, reduction="avg"), "reduction"),
        (lambda: MarginHead(4, 3, label_smoothing=1.5), "label_smoothing"),
        (lambda: MarginHead(4, 3, sample_rate=0), "sample_rate"),
        (lambda: MarginHead(4, 3, backend="cuda"), "backend"),
        (lambda: MarginHead(4, 3, memory_budget=0), "memory_budget"),
    ],
)
def test_a_bad_setting_is_named(build, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        build()


X, LABELS = torch.ones(2, 4), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda head: MarginHead(4, 3, ArcFace), TypeError, "margin must be a Margin"),
        (lambda head: head(X[:, :3], LABELS), ValueError, r"features .*4\), got \(2, 3\)"),
        (lambda head: head(X.long(), LABELS), TypeError, "features must be a floating"),
        (lambda head: head(X, LABELS.float()), TypeError, "labels .* got torch.float32"),
        (lambda head: head(X, LABELS.bool()), TypeError, "labels .* got torch.bool"),
        (lambda head: head(X, [0, 1]), TypeError, "labels .* got list"),
        (lambda head: head(X, LABELS[:, None]), ValueError, r"labels .*\(2, 4\), got \(2, 1\)"),
        (lambda head: head.logits(X, LABELS[:1]), ValueError, r"labels .*\(2, 4\), got \(1,\)"),
        (lambda head: head(X.to("meta"), LABELS), ValueError, "features must be on cpu"),
        (lambda head: head(X, mix=(LABELS, 0.5)), ValueError, "labels are required"),
        (lambda head: head(X, LABELS, mix=LABELS), TypeError, "mix must be a pair"),
        (lambda head: head(X, LABELS, mix=(LABELS, 2)), ValueError, "mix's share"),
        (lambda head: head(X, LABELS, mix=(LABELS + 2, 0.5)), ValueError, "range"),
        (lambda head: head.predict(X, 4), ValueError, "k must be at most"),
        (lambda head: margin_cross_entropy(X, X[:1], LABELS), ValueError, "weight must"),
        (lambda head: margin_cross_entropy(X, X, LABELS, AdaFace()), ValueError, "state is"),
    ],
)
def test_a_bad_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(MarginHead(4, 3))


def test_the_head_loads_nothing_heavy_but_torch():
    heavy = "{'triton', 'sklearn', 'matplotlib', 'PIL', 'torch._dynamo'}"
    code = (
        "import sys, torch, largemargin\n"
        "largemargin.MarginHead(4, 3)(torch.ones(1, 4), torch.tensor([0])).backward()\n"
        f"print({heavy} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_m_1_is_linear_and_cross_entropy(backend):
    head = MarginHead(6, 5, LSoftmax(1), backend=backend)
    x, labels = batch_for(head)

    assert_near(head(x, labels), F.cross_entropy(x @ head.weight.T, labels))
