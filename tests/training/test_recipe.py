"""The default nets, and what the recipe chooses for them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from toy_data import QUICK

from largemargin import load_run
from largemargin.data import ImageFormat, Samples
from largemargin.models import ResidualNeck, residual_cnn
from largemargin.training import RunFolder, Settings, _recipe, resume, train
from largemargin.training._settings import resolve_inputs

pytestmark = pytest.mark.usefixtures("no_picture")


@pytest.mark.parametrize(
    ("small", "shape", "widths", "values"),
    [
        (True, (1, 28, 28), [32, 64, 128], 128 * 4 * 4),
        (True, (3, 64, 37), [32, 64, 128, 256], 256 * 4 * 3),
        (True, (1, 4, 4), [32, 64], 64 * 2 * 2),
        (False, (3, 32, 32), [32, 64, 128, 256], 256 * 4 * 4),
        (False, (1, 5, 64), [32, 64, 128, 256, 256], 256 * 1 * 4),
    ],
)
def test_residual_nets_keep_the_layouts_that_saved_runs_name(small, shape, widths, values):
    net = residual_cnn(ImageFormat(*shape), 8, small)

    found = [m.out_channels for m in net.modules() if isinstance(m, torch.nn.Conv2d)]
    assert found == [32, *np.repeat(widths[1:], 3)]
    assert net[-2].in_features == values
    assert net(torch.randn(2, *shape)).shape == (2, 8)


@pytest.mark.parametrize(("device", "name"), [("cpu", "residual-small"), ("cuda", "residual")])
def test_a_gpu_gets_the_larger_net(device, name):
    assert resolve_inputs(Settings(), ImageFormat(3, 32, 32), torch.device(device)).backbone == name


@pytest.mark.parametrize("size", [20, 64])
def test_the_neck_starts_with_the_features_own_angles(size):
    features = F.normalize(torch.randn(30, 20))

    embeddings = F.normalize(ResidualNeck(20, size).eval()(features))

    torch.testing.assert_close(embeddings @ embeddings.T, features @ features.T)


@pytest.mark.parametrize(("margin", "sub_centers"), [("lsoftmax", 1), ("arcface", 3)])
def test_the_untrained_model_picks_the_nearest_class_mean(margin, sub_centers):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(20), np.arange(3, 23))
    features = 50 + rng.normal(size=(20, 130))[labels] + rng.normal(size=(len(labels), 130))
    samples = Samples.from_arrays(features.astype(np.float32), labels)
    settings = Settings(
        margin, sub_centers=sub_centers, backbone="residual-mlp", embedding_size=130
    )
    model = _recipe.build_model(settings, 130, samples.class_names)

    _recipe.initialize_from(model, settings, samples)

    assert model.eval()(torch.from_numpy(samples.inputs)).argmax(1).tolist() == labels.tolist()
    assert len(model.head.weight.unique(dim=0)) == 20 * sub_centers


def test_the_neck_learns_classes_that_no_plane_or_mean_tells_apart(tmp_path):
    features = np.random.default_rng(0).normal(size=(1000, 2))
    np.savez(tmp_path / "xor.npz", features=features, labels=(features.prod(1) > 0).astype(int))

    assert train(tmp_path / "xor.npz", tmp_path / "run", Settings(steps=200))["test_error"] < 0.1


def test_wide_features_keep_their_width(tmp_path):
    np.savez(tmp_path / "data.npz", features=np.eye(20, 384), labels=np.arange(20) % 2)

    train(tmp_path / "data.npz", tmp_path / "run", Settings(steps=1))

    assert load_run(tmp_path / "run").head.in_features == 384


@pytest.mark.parametrize(("augment", "distorted"), [("warp", 38), ("affine", 40)])
def test_only_warp_leaves_the_last_steps_undistorted(
    images, tmp_path, monkeypatch, augment, distorted
):
    kinds = []
    monkeypatch.setattr(_recipe, "augment", lambda inputs, kind, _: kinds.append(kind) or inputs)

    train(images, tmp_path, Settings(**{**QUICK, "steps": 40}, augment=augment), stop_after=30)
    resume(RunFolder.open(tmp_path))

    assert kinds == [augment] * distorted + ["none"] * (40 - distorted)
