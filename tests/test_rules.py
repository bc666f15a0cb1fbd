"""Rules on the rivals, SphereFace2, the bias and the learnt scale, each against its formula."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from by_hand import RULES, logits_by_hand, loss_by_hand, next_t
from support import (
    CLASSES,
    MARGINS,
    assert_all_near,
    assert_near,
    autocast,
    batch_for,
    loss_through_logits,
    relative_error,
    with_grads,
)
from torch.utils.checkpoint import checkpoint

from largemargin import (
    ArcFace,
    Curricular,
    InterClassFilter,
    InterTopK,
    LSoftmax,
    MagFace,
    MarginHead,
    MisclassifiedVectors,
    SphereFace2,
)
from largemargin._core.sample import sample_classes
from largemargin.functional import margin_cross_entropy
from largemargin.optim import FusedSGD

every_rule = pytest.mark.parametrize("rule", RULES)


def head_for(rule, classes=9, width=6, **options):
    margin, own = RULES[rule]
    head = MarginHead(width, classes, margin, **own, **options)
    if head.bias is not None:
        head.bias.data.normal_()
    if head.rivals_state is not None:
        head.rivals_state.fill_(0.3)
    return head


def far_batch_for(head, rows):
    """Rows at every angle to their class."""
    x, labels = batch_for(head, rows)
    x.data[::3] *= -1
    return x, labels


def results_of(loss, x, head, upstream=None):
    return with_grads(loss, x, *head.parameters(), upstream=upstream)


@every_rule
@pytest.mark.parametrize("busy", [False, True], ids=["alone", "with-every-option"])
def test_the_loss_and_gradients_follow_the_formula(rule, backend, busy):
    classes, options = (300, {"memory_budget": 2**17}) if busy else (9, {})
    if busy:
        options.update(class_weight=torch.rand(classes) + 0.1, class_offset=torch.randn(classes))
        options.update(sub_centers=2, reduction="none")
        options.update(label_smoothing=0 if "sphere" in rule else 0.2)
    head = head_for(rule, classes, backend=backend, **options)
    x, labels = far_batch_for(head, 20)
    mix = (labels.roll(1), 0.3) if busy else None
    labels[1] = -100 if busy else 0
    expected = loss_by_hand(head, x, labels, mix)
    upstream = torch.randn(expected.shape)

    ours = results_of(head(x, labels, mix=mix), x, head, upstream)

    assert_all_near(ours, results_of(expected, x, head, upstream.double()), 1e-4)


@every_rule
def test_the_labelled_logits_follow_the_formula(rule):
    head = head_for(rule, class_offset=torch.randn(9))
    (x, labels), upstream = far_batch_for(head, 12), torch.randn(12, 9)
    expected = logits_by_hand(head, x, labels, next_t(head, x, labels, 1))

    ours = results_of(head.logits(x, labels), x, head, upstream)

    assert_all_near(ours, results_of(expected, x, head, upstream.double()), 1e-4)


@every_rule
@pytest.mark.parametrize("backend", ["blocked", "triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_products_cost_only_their_rounding(rule, backend, dtype):
    head = head_for(rule, 200, 40, backend=backend)
    if head.margin_bias is not None:  # At its own start its gradient cancels to nearly nothing.
        head.margin_bias.data.fill_(head.margin.first_bias(head.num_classes))
    x, labels = batch_for(head, 20)
    expected = results_of(loss_by_hand(head, x, labels), x, head)

    with autocast(dtype):
        loss = head(x, labels)

    # A rival that rounds across a threshold changes by a step.
    tolerance = 0.05 if head.rivals is not None else 0.01
    for ours, exact in zip(results_of(loss, x, head), expected, strict=True):
        assert relative_error(ours, exact) < tolerance


@every_rule
def test_a_recorded_tail_and_a_compiled_graph_follow_the_formula(rule, gpu_route):
    torch.compiler.reset()
    head = head_for(rule, backend="blocked", reduction="none")
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")

    for call in (head, head, head, compiled, compiled):
        (x, labels), upstream = far_batch_for(head, 6), torch.randn(6)
        mix = (labels.roll(1), 0.25)
        expected = results_of(loss_by_hand(head, x, labels, mix), x, head, upstream.double())
        t = next_t(head, x, torch.stack([labels, mix[0]]), torch.tensor([[0.75], [0.25]]))

        assert_all_near(results_of(call(x, labels, mix=mix), x, head, upstream), expected, 1e-4)
        assert t is None or head.rivals_state.item() == pytest.approx(t, abs=1e-6)


@every_rule
def test_a_small_head_has_the_formulas_second_derivative(rule):
    head = head_for(rule, dtype=torch.float64)
    x, labels = far_batch_for(head, 6)

    def curvature(loss):
        slopes = torch.autograd.grad(loss, (x, *head.parameters()), create_graph=True)
        return results_of(sum(slope.square().sum() for slope in slopes), x, head)

    assert_all_near(curvature(loss_by_hand(head, x, labels)), curvature(head(x, labels)), 1e-6)


@every_rule
@pytest.mark.parametrize("backend", ["blocked", "triton"], indirect=True)
def test_a_fused_optimiser_takes_the_same_steps(rule, backend):
    heads = [head_for(rule, backend=backend)]
    heads.append(copy.deepcopy(heads[0]))
    optimizers = FusedSGD(heads[0], 0.05, 0.9), torch.optim.SGD(heads[1].parameters(), 0.05, 0.9)

    for batch in [batch_for(heads[0]) for _ in range(2)]:
        for head, optimizer in zip(heads, optimizers, strict=True):
            optimizer.zero_grad()
            head(*batch).backward()
            optimizer.step()

    assert_all_near(*(head.state_dict().values() for head in heads))


@every_rule
def test_a_sampled_step_is_a_whole_step_on_the_sample(rule):
    head = head_for(rule, 100, sample_rate=0.2, class_offset=torch.randn(100))
    x, labels = batch_for(head, 8)
    torch.manual_seed(1)
    sample = sample_classes(labels, 100, 20)
    small = head_for(rule, 20, class_offset=torch.zeros(20))
    state = head.state_dict().items()
    small.load_state_dict({name: x[sample] if x.shape[:1] == (100,) else x for name, x in state})
    expected = results_of(loss_by_hand(small, x, torch.searchsorted(sample, labels)), x, small)

    torch.manual_seed(1)
    loss, dx, dw, *_ = results_of(head(x, labels), x, head)

    assert_all_near((loss, dx, dw[sample]), expected[:3], 1e-4)


@every_rule
def test_checkpointing_and_a_resume_change_nothing(rule):
    whole, batches = head_for(rule), [batch_for(head_for(rule)) for _ in range(4)]
    broken = copy.deepcopy(whole)

    def train(head, batches, call):
        optimizer = torch.optim.SGD(head.parameters(), 0.05)
        for pair in zip(batches[::2], batches[1::2], strict=True):
            optimizer.zero_grad()
            for loss in [call(head, *batch) for batch in pair]:
                loss.backward()
            optimizer.step()

    train(whole, batches, MarginHead.__call__)
    train(broken, batches[:2], lambda *call: checkpoint(*call, use_reentrant=False))
    with torch.device("meta"):
        resumed = head_for(rule)
    resumed.load_state_dict(broken.state_dict(), assign=True)
    train(resumed, batches[2:], lambda *call: checkpoint(*call, use_reentrant=True))

    assert_all_near(resumed.state_dict().values(), whole.state_dict().values())


@every_rule
def test_to_empty_starts_every_new_tensor(rule):
    margin, options = RULES[rule]
    options = {**options, "class_offset": torch.randn(9)}
    fresh = MarginHead(6, 9, margin, **options).state_dict()

    filled = MarginHead(6, 9, margin, device="meta", **options).to_empty(device="cpu").state_dict()

    assert_all_near(*([*state.values()][1:] for state in (filled, fresh)))


@every_rule
def test_predictions_and_accuracy_have_no_rule_and_no_offset(rule, backend):
    has_bias = RULES[rule][1].get("bias")
    head = head_for(rule, backend=backend, class_offset=None if has_bias else 9 * torch.randn(9))
    x, labels = batch_for(head, 40)
    logits = head.scale * torch.cosine_similarity(x[:, None], head.weight, dim=-1)
    logits = logits + head.bias if has_bias else logits

    head(x, labels)

    assert_near(head(x), logits)
    assert_all_near(head.predict(x, 3), reversed(logits.softmax(1).topk(3)))
    assert_near(head.stats.accuracy, (logits.argmax(1) == labels).float().mean())


@pytest.mark.parametrize(
    "rule", [InterTopK(2), InterClassFilter(), MisclassifiedVectors(), Curricular()], ids=str
)
def test_a_rule_goes_with_any_normalised_margin(rule):
    for margin in [*MARGINS.values(), ArcFace()]:
        if margin.scale is None or isinstance(margin, MagFace):  # Its penalty is in no logit.
            continue
        head = MarginHead(6, CLASSES, margin, rivals=rule, sub_centers=2)
        head.step.fill_(2)
        x, labels = far_batch_for(head, 12)
        labels[3], results = -100, []
        for call in (MarginHead.__call__, loss_through_logits):
            twin = copy.deepcopy(head)
            torch.manual_seed(1)
            results.append(with_grads(call(twin, x, labels), x, twin.weight))
        assert_all_near(*results, 1e-4)


def test_the_penalty_follows_a_warm_up():
    head = MarginHead(6, 9, ArcFace(0.4, 8, warmup_steps=4), rivals=InterTopK(3))
    halfway = MarginHead(6, 9, ArcFace(0.2, 8), rivals=InterTopK(3))
    halfway.weight = head.weight
    head.step.fill_(2)
    batch = batch_for(head)

    assert_near(head(*batch), loss_by_hand(halfway, *batch))


def test_curriculars_mean_moves_in_training_only_and_ignores_a_bad_batch():
    head = head_for("curricular")
    x, labels = batch_for(head)

    head.eval()(x, labels).backward()
    head.train()(x, labels)
    head(x * math.nan, labels).backward()
    head(x, labels * 0 - 100).backward()

    assert head.rivals_state.item() == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("margin", "classes"),
    [(SphereFace2(), 1000), (SphereFace2(0.5, 64), 2), (SphereFace2(kind="arc"), 30)],
    ids=str,
)
def test_the_authors_first_bias_has_no_gradient_at_right_angles(margin, classes):
    margin = replace(margin, initial_bias=margin.first_bias(classes))
    head = MarginHead(2, classes, margin, dtype=torch.float64)
    head.weight.data = torch.tensor([[1.0, 0]]).double().repeat(classes, 1)

    loss = head(torch.tensor([[0, 1.0]]).double(), torch.tensor([0]))

    assert abs(with_grads(loss, head.margin_bias)[1]) < 1e-9
    assert_near(SphereFace2(0.4, 40).first_bias(1000), 7.943, 1e-4)


@pytest.mark.parametrize("width", [2, 8, 256])
@pytest.mark.parametrize("kind", ["cos", "arc"])
def test_sphereface2s_bias_starts_with_no_gradient_on_random_features(width, kind):
    torch.manual_seed(0)
    head = MarginHead(width, 200, SphereFace2(kind=kind))

    head(torch.randn(8000, width), torch.randint(200, (8000,))).backward()

    # The labels alone pull on it with 0.7.
    assert abs(head.margin_bias.grad) < 0.1


def test_the_functional_form_takes_what_a_head_holds():
    for rule in ("curricular", "sphereface2", "bias"):
        head = head_for(rule, class_offset=torch.randn(9))
        x, labels = batch_for(head)
        names = ("bias", "margin_bias", "rivals", "rivals_state", "class_offset")
        held = {name: getattr(head, name) for name in names}

        loss = margin_cross_entropy(x, head.weight, labels, head.margin, **held)

        assert_near(loss, loss_by_hand(head, x, labels))


@pytest.mark.parametrize(
    ("margin", "options", "name"),
    [
        (LSoftmax(), {"rivals": Curricular()}, "rivals"),
        (ArcFace(), {"rivals": InterTopK(5)}, "k"),
        (ArcFace(), {"rivals": Curricular(), "bias": True}, "bias"),
        (LSoftmax(), {"learn_scale": True}, "learn_scale"),
        (SphereFace2(), {"label_smoothing": 0.1}, "label_smoothing"),
        (SphereFace2(), {"rivals": Curricular()}, "rivals"),
        (ArcFace(), {"class_offset": torch.tensor([1.0, 1, 1, 1, 0]).log()}, "class_offset"),
    ],
)
def test_what_has_no_meaning_is_refused(margin, options, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        MarginHead(4, 5, margin, **options)


@pytest.mark.parametrize(("name", "value"), [("margin", SphereFace2()), ("learn_scale", True)])
def test_a_parameter_that_no_optimiser_would_hold_cannot_be_added(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be given when the head is built"):
        setattr(MarginHead(4, 5, ArcFace()), name, value)
