"""A run that ends up useless fails with the cause, and one that merely has a hard task does not."""

import numpy as np
import pytest
import torch
from toy_data import QUICK

from largemargin import load_run
from largemargin.training import RunFolder, Settings, TrainingFailedError, resume, train

pytestmark = pytest.mark.usefixtures("no_picture")


def write(folder, features, labels):
    np.savez(folder / "data.npz", features=features, labels=labels)
    return folder / "data.npz"


def noise(rows, width):
    return np.random.default_rng(0).normal(size=(rows, width))


def test_divergence_stops_the_run_and_keeps_finite_weights(features, tmp_path):
    with pytest.raises(TrainingFailedError, match=r"loss became.*learning rate.*holds step 0"):
        train(features, tmp_path, Settings(**QUICK, lr=1e12))

    assert all(value.isfinite().all() for value in load_run(tmp_path).state_dict().values())
    assert not (tmp_path / "summary.json").exists()


def test_collapse_under_the_pure_loss_blames_the_margin(tmp_path):
    settings = Settings(margin_options={"anneal": 0}, backbone="small", steps=1000, batch_size=16)

    with pytest.raises(TrainingFailedError, match=r"collapsed.*margin is probably too strong"):
        train("digits", tmp_path, settings)


def test_class_weights_that_fall_together_blame_the_scale(tmp_path):
    # On a hard task, ArcFace's loss is lowest with all weights on one side and features opposite.
    labels = np.arange(3000) % 10
    data = write(tmp_path, noise(3000, 10) + np.eye(10)[labels], labels)
    options = {"m": 0.5, "scale": 64}
    settings = Settings("arcface", options, backbone="mlp", embedding_size=16, steps=200)

    with pytest.raises(TrainingFailedError, match=r"class weights collapsed.*--scale auto"):
        train(data, tmp_path / "run", settings)


@pytest.mark.parametrize("margin", ["lsoftmax", "sphereface2"])
def test_features_that_fall_together_are_named(tmp_path, margin):
    data = write(tmp_path, np.ones((200, 4)), np.arange(200) % 4)

    with pytest.raises(TrainingFailedError, match=r"features collapsed"):
        train(data, tmp_path / "run", Settings(margin, steps=60, backbone="mlp"))


@pytest.mark.parametrize("common", [0.5, 0.9])
def test_labels_unrelated_to_the_inputs_fail_also_when_resumed(tmp_path, common):
    data = write(tmp_path, noise(2000, 3), (np.arange(2000) >= 2000 * common).astype(int))
    run = tmp_path / "run"

    with pytest.raises(TrainingFailedError, match=r"near chance.*holds step 60"):
        train(data, run, Settings(steps=60))
    with pytest.raises(TrainingFailedError, match=r"near chance.*holds step 60"):
        resume(RunFolder.open(run))

    assert not (run / "summary.json").exists()
    assert load_run(run)(torch.zeros(1, 3)).shape == (1, 2)


def test_labels_that_were_only_memorised_fail_on_the_test_part(tmp_path):
    data = write(tmp_path, noise(1000, 200), np.arange(1000) % 5)

    with pytest.raises(TrainingFailedError, match=r"near chance.* of test samples"):
        train(data, tmp_path / "run", Settings(steps=100))


def test_a_rare_class_that_never_wins_the_vote_is_no_failure(tmp_path):
    labels = (np.arange(4000) % 20 == 0).astype(int)
    data = write(tmp_path, noise(4000, 2) + 0.9 * labels[:, None], labels)

    summary = train(data, tmp_path / "run", Settings(steps=150))

    assert summary["test_error"] == pytest.approx(0.05, abs=0.01)


def test_a_trial_of_a_few_steps_and_a_pause_are_not_judged(tmp_path):
    data = write(tmp_path, noise(2000, 3), np.arange(2000) % 2)

    assert train(data, tmp_path / "trial", Settings(steps=10))["finished"]
    assert train(data, tmp_path / "pause", Settings(steps=99), stop_after=60)["steps"] == 60


def test_weights_that_draw_together_to_soften_a_large_scale_are_no_failure(tmp_path):
    labels = np.arange(4000) % 2
    data = write(tmp_path, noise(4000, 5) + 0.5 * labels[:, None], labels)
    options = {"backbone": "linear", "embedding_size": 4, "weight_decay": 0, "steps": 200}

    summary = train(data, tmp_path / "run", Settings("normface", {"scale": 64}, **options))

    assert summary["test_error"] < 0.35
    assert torch.cosine_similarity(*load_run(tmp_path / "run").head.weight, dim=0) > 0.9
