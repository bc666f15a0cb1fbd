import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from toy_data import QUICK, write_images

from largemargin.ops.deferred.terms import Terms
from largemargin.training import RunFolder, Settings, _loop, _recipe, resume, train

pytestmark = pytest.mark.usefixtures("no_picture")
SCHEDULED = Settings(**QUICK, margin_options={"anneal": "inverse:100,0.5,1"})


def assert_same_run(first, second):
    weights = [load_file(run / "weights.safetensors") for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (first / "metrics.csv").read_text() == (second / "metrics.csv").read_text()


def before_step(patch, step, action):
    rate = _recipe._learning_rate

    def rate_after_action(settings, finished):
        if finished + 1 == step:
            action()
        return rate(settings, finished)

    patch.setattr(_recipe, "_learning_rate", rate_after_action)


@pytest.fixture(scope="module")
def unbroken(images, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(images, run, SCHEDULED)
    return run


@pytest.mark.parametrize(
    "options",
    [
        {"margin": "adaface", "optimizer": "adamw"},
        {"margin": "elasticface", "sample_rate": 0.7, "mirror": True},
        {"precision": "bfloat16"},
        {"precision": "float16"},
    ],
)
def test_paused_run_ends_as_an_unbroken_one(images, tmp_path, options):
    settings = Settings(**{**QUICK, "steps": 12, **options})
    train(images, tmp_path / "whole", settings)

    assert not train(images, tmp_path / "parts", settings, stop_after=5)["finished"]
    assert resume(RunFolder.open(tmp_path / "parts"))["finished"]

    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_step_in_progress(images, unbroken, tmp_path, monkeypatch, number):
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        before_step(patch, 14, lambda: signal.raise_signal(number))
        with pytest.raises(KeyboardInterrupt, match="saved step 14"):
            train(images, tmp_path, SCHEDULED)
    assert signal.getsignal(number) is handler

    resume(RunFolder.open(tmp_path))

    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("optimizer", ["nesterov", "adamw"])
def test_a_large_head_gets_a_fused_optimiser_and_the_same_run(
    features, tmp_path, monkeypatch, optimizer
):
    settings = Settings(**{**QUICK, "steps": 10, "optimizer": optimizer, "lr": 0.01})
    train(features, tmp_path / "dense", settings)
    train(features, tmp_path / "switched", settings, stop_after=4)
    monkeypatch.setattr("largemargin.training._recipe._LARGE_HEAD", 1)
    monkeypatch.setattr("largemargin.ops.rivals.small._MOST_LOGITS", 0)
    monkeypatch.setattr("largemargin._core.options._CACHED_WEIGHTS", 0)
    spent, spend = [], Terms.spend
    monkeypatch.setattr(Terms, "spend", lambda terms: spent.append(spend(terms)))

    resume(RunFolder.open(tmp_path / "switched"))

    assert len(spent) == 6
    weights = (load_file(tmp_path / name / "weights.safetensors") for name in ("switched", "dense"))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def test_kill_while_saving_leaves_the_checkpoint_before(images, unbroken, tmp_path, monkeypatch):
    def die_half_way(tensors):
        yield b"half a checkpoint"
        raise SystemExit

    train(images, tmp_path, SCHEDULED, stop_after=7)
    with monkeypatch.context() as patch:
        patch.setattr("largemargin.training._tensor_files._file_pieces", die_half_way)
        with pytest.raises(SystemExit):
            resume(RunFolder.open(tmp_path))
    with (tmp_path / "metrics.csv").open("a") as metrics:
        metrics.write("31,0.2")
    assert not (tmp_path / "summary.json").exists()

    resume(RunFolder.open(tmp_path))

    assert_same_run(tmp_path, unbroken)


def test_checkpoints_are_written_as_time_passes(images, tmp_path, monkeypatch):
    monkeypatch.setattr(_loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(_loop, "_SAVING_SHARE", float("inf"))
    before_step(monkeypatch, 26, lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        train(images, tmp_path, SCHEDULED)

    assert load_file(tmp_path / "checkpoint.safetensors")["progress/step"] == 25


def test_data_may_move_but_not_change(images, unbroken, tmp_path):
    train(images, tmp_path / "run", SCHEDULED, stop_after=3)
    folder = RunFolder.open(tmp_path / "run")

    with pytest.raises(ValueError, match="is not the data"):
        resume(folder, write_images(tmp_path / "more", count=11))
    resume(folder, shutil.copytree(images, tmp_path / "moved"))

    assert_same_run(folder.path, unbroken)


def test_resuming_a_finished_run_never_starts_it_again(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")

    assert resume(RunFolder.open(run))["steps"] == 30
    (run / "checkpoint.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="cannot resume"):
        resume(RunFolder.open(run))

    assert_same_run(run, unbroken)
