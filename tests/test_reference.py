"""Agreement with the original Caffe layers, in float64."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_all_near, assert_near, head_with, with_grads

from largemargin import InverseDecay, LSoftmax, SphereFace, softmax, softmax_cross_entropy

REFERENCE = Path(__file__).parent / "reference"
TOLERANCE = 1e-6
CLAMP = -math.log(torch.finfo(torch.float32).tiny)  # The original's limit on a row's loss.


def cases(*patterns, without=()):
    paths = sorted(path for pattern in patterns for path in REFERENCE.glob(f"{pattern}.npz"))
    assert paths
    kept = [path for path in paths if not path.stem.endswith(without)]
    return pytest.mark.parametrize("path", kept, ids=[path.stem for path in kept])


def load(path):
    with np.load(REFERENCE / path) as file:
        return {k: v.item() if v.ndim == 0 else torch.from_numpy(v) for k, v in file.items()}


def schedule_of(case):
    settings = (case[key] for key in ("base", "gamma", "power", "lambda_min", "iteration"))
    return InverseDecay(*settings)


def layer_of(case, family=LSoftmax, **options):
    head = head_with(case["weight"], family(case["m"], schedule_of(case)), **options)
    return head, case["x"].requires_grad_().flatten(case["axis"]), case["labels"].long()


def run_layer(case, backend):
    """Return our logits and their gradients, then the fused loss and its, and the original's."""
    head, features, labels = layer_of(case)
    logits = head.logits(features, labels)
    ours = with_grads(logits, case["x"], head.weight, upstream=case["top_diff"])
    head, features, labels = layer_of(case, backend=backend)
    ours += with_grads(head(features, labels), case["x"], head.weight)
    assert head.stats.lambda_ == pytest.approx(case["lambda"], rel=TOLERANCE)
    keys = ("logits", "grad_x", "grad_weight", "loss", "loss_grad_x", "loss_grad_weight")
    return ours, [torch.as_tensor(case[key], dtype=torch.float64) for key in keys]


@pytest.mark.parametrize("backend", ["plain", "blocked"])
@cases("lsoftmax/*", "edge/lsoftmax_*", without=("tiny_norms", "zero_x", "exact"))
def test_lsoftmax_matches_the_original(path, backend):
    assert_all_near(*run_layer(load(path), backend), TOLERANCE)


@cases("lsoftmax/m4_*")
def test_kernels_match_the_original_in_float32(path, triton_device):
    case = load(path)
    head, features, labels = layer_of(case, backend="triton", dtype=torch.float32)

    loss = head(features.float().to(triton_device), labels.to(triton_device))

    expected = (case[key] for key in ("loss", "loss_grad_x", "loss_grad_weight"))
    assert_all_near(with_grads(loss, case["x"], head.weight), expected)


@pytest.mark.parametrize("backend", ["plain", "blocked"])
def test_huge_features_on_segment_edges_match_but_for_the_originals_clamp(backend):
    case = load("edge/lsoftmax_m3_boundaries_exact.npz")
    ours, theirs = run_layer(case, backend)
    head, features, labels = layer_of(case, backend=backend, reduction="none")

    clamped = head(features, labels).clamp_max(CLAMP).mean()

    assert_all_near((*ours[:3], clamped, *ours[4:]), theirs, TOLERANCE)


@pytest.mark.parametrize("backend", ["plain", "blocked"])
def test_a_zero_embedding_matches_except_where_the_original_is_nan(backend):
    ours, theirs = run_layer(load("edge/lsoftmax_m4_zero_x.npz"), backend)

    assert all(value.isfinite().all() for value in ours)
    assert_all_near(ours, map(torch.where, map(torch.isnan, theirs), ours, theirs), TOLERANCE)


@pytest.mark.parametrize("backend", ["plain", "blocked"])
def test_tiny_norms_match_and_are_not_bent_by_the_originals_epsilon(backend):
    case = load("edge/lsoftmax_m4_tiny_norms.npz")
    ours, theirs = run_layer(case, backend)
    # |x| |w| is near the original's 1e-9 here. Exact logits are homogeneous in x and w.
    enlarged = {**case, "x": case["x"].detach() * 1e5, "weight": case["weight"] * 1e5}
    large, _ = run_layer(enlarged, backend)

    assert_all_near((ours[0], ours[3]), (theirs[0], theirs[3]), TOLERANCE)
    assert_all_near((ours[0] * 1e10, ours[1] * 1e5, ours[2] * 1e5), large[:3], 1e-12)


@cases("asoftmax/*", "edge/asoftmax_*")
def test_sphereface_logits_match_the_original_where_it_has_any(path):
    case = load(path)
    head, features, labels = layer_of(case, SphereFace)

    logits = head.logits(features, labels)

    assert logits.isfinite().all()
    assert_near(logits, torch.where(case["logits"].isnan(), logits, case["logits"]), TOLERANCE)
    assert torch.equal(head.weight, case["weight"])


@cases("lambda/*", without=("test_phase",))
def test_lambda_follows_the_original_over_training_steps(path):
    case = load(path)
    head = head_with(torch.eye(2).double(), LSoftmax(4, schedule_of(case)))
    seen = []

    for _ in case["lambda"]:
        head(torch.ones(1, 2).double(), torch.tensor([0])).backward()
        seen.append(head.stats.lambda_)

    np.testing.assert_allclose(seen, case["lambda"], rtol=TOLERANCE)


@cases("softmax/*")
def test_softmax_matches_the_original(path):
    case = load(path)
    x = case["x"].requires_grad_()

    ours = with_grads(softmax(x, case["axis"]), x, upstream=case["top_diff"])

    assert_all_near(ours, (case["prob"], case["grad_x"]), TOLERANCE)


@cases("softmax_loss/*")
def test_softmax_loss_matches_the_original(path):
    case = load(path)
    x, axis, labels = case["x"].requires_grad_(), case["axis"], case["labels"].long()
    ignored = case["ignore_label"] if case["has_ignore_label"] else -100
    divisors = {"FULL": labels.numel(), "BATCH_SIZE": math.prod(x.shape[:axis]), "NONE": 1}

    if case["normalization"] == "VALID":
        loss = softmax_cross_entropy(x, labels, axis, ignored)
    else:
        loss = softmax_cross_entropy(x, labels, axis, ignored, "sum")
        loss = loss / divisors[case["normalization"]]

    ours = with_grads(loss, x, upstream=torch.full_like(loss, case["loss_weight"]))
    assert_all_near(ours, (case["loss"], case["grad_x"]), TOLERANCE)


def test_softmax_loss_is_the_originals_without_its_clamp():
    case = load("edge/softmax_loss_clamped.npz")
    x = case["x"].requires_grad_()

    losses = softmax_cross_entropy(x, case["labels"].long(), reduction="none")

    assert losses.max() > CLAMP
    assert_near(losses.clamp_max(CLAMP).sum(), case["loss"], TOLERANCE)
    assert_near(with_grads(losses.sum(), x)[1], case["grad_x"], TOLERANCE)
