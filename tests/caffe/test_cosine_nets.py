"""The nets of NormFace and AM-Softmax, against their layers written out on whole logits."""

import pickle

import numpy as np
import pytest
import torch
from prototxt import layer, loss
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, normalize, one_hot
from torch.testing import assert_close

from largemargin import load_run
from largemargin.caffe import resume_solver, train_solver
from largemargin.training import RunFolder

UNIT = layer("Normalize", "normalize_param { bp_norm: true }", "unit", top="x length")
ROWS = "num_output: 10 bias_term: false normalize: true weight_filler { type: 'xavier' }"
COSINE = layer("InnerProduct", f"inner_product_param {{ {ROWS} }}")
FIXED = layer("Scale", "param { lr_mult: 0 } scale_param { filler { value: 30 } }", "s", "a", "a")
BY_CLASS = layer("Scale", "scale_param { filler { value: 30 } }", "s", "a", "a")
LEARNT = layer(
    "Scale", "scale_param { num_axes: 0 min_value: 9 filler { value: 9 } }", "s", "a", "a"
)
POWER = layer("Power", "power_param { scale: 12 }", "p", "a", "a")
BY_LENGTH = layer("ChannelScale", "", "c", "a length", "a")
ACCURACY = layer("Accuracy", "", "accuracy", "a label")


def add(settings="bias: -0.25"):
    return layer(
        "LabelSpecificAdd", f"label_specific_add_param {{ {settings} }}", "m", "a label", "a"
    )


def with_bias(values, labels, bias):
    return values + bias * one_hot(labels, 10) * (values > -bias)


@pytest.fixture
def batch():
    """Features on both sides of the cosine at which the margin starts, and their classes."""
    torch.manual_seed(0)
    weight, labels = torch.randn(10, 8), torch.arange(20) % 10
    x = weight[labels] * torch.linspace(-1, 2, 20)[:, None] + torch.randn(20, 8)
    return x.requires_grad_(), weight.requires_grad_(), labels


@pytest.mark.parametrize(
    ("text", "saved", "bias", "fused"),
    [
        (UNIT + COSINE + add() + FIXED, torch.full((10,), 20.0), -0.25, True),
        (UNIT + COSINE + add() + LEARNT, torch.tensor(11.0), -0.25, True),
        (UNIT + COSINE + LEARNT, torch.tensor(11.0), 0, True),
        (UNIT + COSINE + add("bias: 0.5") + POWER, 12, 0.5, True),
        (UNIT + COSINE + add() + BY_LENGTH, "length", -0.25, True),
        (UNIT + COSINE + add() + BY_CLASS, torch.arange(10.0), -0.25, False),
        (UNIT + COSINE + add() + FIXED, torch.arange(10.0), -0.25, False),
        (COSINE + add() + POWER, 12, -0.25, False),
    ],
)
def test_loss_gradients_and_logits(build, batch, text, saved, bias, fused):
    x, weight, labels = batch
    weights = {"a": [weight.detach()], "s": [saved] if torch.is_tensor(saved) else []}
    scale = x.norm(dim=1, keepdim=True) if isinstance(saved, str) else saved
    plain = (normalize(x) if UNIT in text else x) @ normalize(weight).T
    expected = cross_entropy(scale * with_bias(plain, labels, bias), labels)

    net = build(text + loss() + ACCURACY, x.shape, weights, phase="TRAIN")
    net = pickle.loads(pickle.dumps(net))

    assert (net.head is not None) == fused
    own = (net.head or net.backbone.a).weight
    assert_close(net(x, labels), expected)
    gradients = torch.autograd.grad(net(x, labels), (x, own))
    assert_close(gradients, torch.autograd.grad(expected, (x, weight)), atol=1e-4, rtol=1e-4)
    assert_close(net(x), scale * plain, atol=1e-4, rtol=1e-4)
    assert_close(net.eval()(x, labels), cross_entropy(scale * plain, labels))


@pytest.mark.parametrize("scale", [FIXED, BY_CLASS])
def test_the_bias_follows_its_schedule(build, batch, scale):
    x, weight, labels = batch
    schedule = "bias_base: -0.1 bias_gamma: -0.05 bias_power: 2 bias_min: -0.4 iteration: 1"
    weights = {"a": [weight.detach()], "s": [np.full(10, 30)]}
    net = build(UNIT + COSINE + add(schedule) + scale + loss(), x.shape, weights, phase="TRAIN")
    cosines = normalize(x) @ normalize(weight).T

    for bias in (-0.1975, -0.29, -0.3775, -0.4):
        value = net(x, labels)
        value.backward()

        assert_close(value, cross_entropy(30 * with_bias(cosines, labels, bias), labels))


def test_the_weight_may_be_a_normalised_parameter_layer(build, batch):
    x, weight, labels = batch
    text = (
        layer("Parameter", "parameter_param { shape { dim: [10, 8] } }", "w", "")
        + layer("Normalize", "", "rows", "w")
        + layer("InnerProduct", "inner_product_param { bias_term: false }", "a", "x rows")
    )
    scale = torch.tensor(11.0, requires_grad=True)
    expected = cross_entropy(scale * normalize(x) @ normalize(weight).T, labels)

    net = build(UNIT + text + LEARNT + loss(), x.shape, {"w": [weight.detach()], "s": [11]})

    gradients = torch.autograd.grad(net(x, labels), (net.head.weight, net.backbone.s.weight))
    assert_close(gradients, torch.autograd.grad(expected, (weight, scale)))


def test_without_bp_norm_the_length_passes_no_gradient(build, batch):
    x, weight, labels = batch
    text = UNIT.replace("true", "false") + COSINE + BY_LENGTH + loss()

    net = build(text, x.shape, {"a": [weight.detach()]})

    (gradient,) = torch.autograd.grad(net(x, labels), x)
    assert_close((gradient * x).sum(1), torch.zeros(20))


FLAT = layer("Flatten", top="x")


@pytest.mark.parametrize("scale", [FIXED, LEARNT, BY_CLASS, BY_LENGTH])
def test_a_solver_trains_resumes_and_reloads(small_solver, tmp_path, scale):
    training_only = add("bias_base: -0.01 bias_gamma: -0.01 bias_min: -1") + scale + loss()
    training_only = training_only.replace("layer {", "layer { include { phase: TRAIN }")
    end = training_only if scale != BY_CLASS else add() + scale + loss()
    solver, pixels, labels = small_solver(FLAT + UNIT + COSINE + ACCURACY + end, "base_lr: 0.1")

    summary = train_solver(solver, tmp_path / "whole")
    train_solver(solver, tmp_path / "broken", stop_after=2)
    resume_solver(RunFolder.open(tmp_path / "broken"))

    whole, broken = (
        load_file(tmp_path / run / "weights.safetensors") for run in ("whole", "broken")
    )
    assert_close(broken, whole, rtol=0, atol=0)
    logits = load_run(tmp_path / "whole")(pixels)
    assert summary["test_loss"] == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-4)


def test_a_solver_keeps_rows_at_unit_length_and_the_scale_in_bounds(small_solver, tmp_path):
    solver, *_ = small_solver(
        FLAT + UNIT + COSINE + LEARNT + loss(), "base_lr: 1 weight_decay: 0.5"
    )

    train_solver(solver, tmp_path / "run")

    model = load_run(tmp_path / "run")
    assert_close(model.head.weight.norm(dim=1), torch.ones(10))
    assert model.backbone.s.weight == 9


def test_a_solver_refuses_weights_that_its_text_could_not_hold(
    small_solver, write_weights, tmp_path
):
    solver, *_ = small_solver(FLAT + UNIT + COSINE + FIXED + loss())

    with pytest.raises(ValueError, match=r"layer 's'.*lr_mult"):
        train_solver(solver, tmp_path / "run", weights=write_weights({"s": [np.arange(10)]}))
