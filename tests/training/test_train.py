import csv
import json

import numpy as np
import pytest
import torch
from toy_data import CLASSES, QUICK

from largemargin import ArcFace, InverseDecay, LSoftmax, SelfPaced, load_run
from largemargin.training import (
    PRESETS,
    RunFolder,
    Settings,
    load_samples,
    train,
)
from largemargin.training._margins import _MARGINS

pytestmark = pytest.mark.usefixtures("no_picture")


def rows(run):
    with (run / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_defaults_learn_the_digits(tmp_path):
    summary = train("digits", tmp_path, Settings(epochs=8))

    assert summary["test_error"] < 0.05
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert [int(row["step"]) for row in rows(tmp_path)] == list(range(1, 8 * (1438 // 64) + 1))
    assert float(rows(tmp_path)[-1]["test_error"]) == summary["test_error"]


def test_metrics_follow_the_schedules(features, tmp_path):
    options = {"anneal": "inverse:100,0.5,1,10"}
    train(features, tmp_path, Settings(**QUICK, margin_options=options, lr=0.2, lr_drops=(10,)))

    for step, row in enumerate(rows(tmp_path), 1):
        assert float(row["lambda"]) == pytest.approx(max(10, 100 / (1 + 0.5 * step)), rel=1e-5)
        assert float(row["lr"]) == pytest.approx(0.2 if step <= 10 else 0.02)
        assert float(row["loss"]) > float(row["plain_loss"])


@pytest.mark.parametrize("margin", ["softmax", *_MARGINS])
def test_every_margin_trains_and_loads(features, tmp_path, margin):
    summary = train(features, tmp_path, Settings(**{**QUICK, "steps": 60}, margin=margin, lr=0.02))

    assert summary["test_error"] < 0.2
    assert load_run(tmp_path).class_names == ["0", "1", "2", "3"]


def test_run_records_the_margins_defaults(features, tmp_path):
    train(features, tmp_path, Settings(**QUICK, margin="arcface", margin_options={"m": 0.2}))

    recorded = RunFolder.open(tmp_path).settings["margin_options"]
    assert (recorded["scale"], recorded["anneal"]) == (5, "self-paced:0.0,2.0")
    assert load_run(tmp_path).head.margin == ArcFace(0.2).for_classes(4)


@pytest.mark.parametrize(
    ("classes", "options", "margin"),
    [
        (999, {}, LSoftmax()),
        (1000, {}, LSoftmax(2, SelfPaced(3))),
        (1000, {"warmup_steps": 5}, LSoftmax(2, SelfPaced(3), warmup_steps=5)),
        (1000, {"m": 4}, LSoftmax()),
        (1000, {"anneal": "7"}, LSoftmax(4, 7)),
    ],
)
def test_many_classes_double_the_angle_unless_the_margin_is_set(tmp_path, classes, options, margin):
    labels = np.arange(2 * classes) % classes
    np.savez(tmp_path / "many.npz", features=torch.randn(len(labels), 16), labels=labels)

    train(tmp_path / "many.npz", tmp_path / "run", Settings(steps=2, margin_options=options))

    assert load_run(tmp_path / "run").head.margin == margin


def test_seed_alone_decides_the_result(images, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.rand(seed)
        before = torch.get_rng_state()
        train(images, tmp_path / name, Settings(**QUICK, seed=seed))
        assert torch.equal(torch.get_rng_state(), before)

    assert rows(tmp_path / "a") == rows(tmp_path / "b") != rows(tmp_path / "c")


@pytest.mark.parametrize("workers", [0, 1])
def test_streaming_from_disk_equals_training_from_memory(images, tmp_path, monkeypatch, workers):
    train(images, tmp_path / "memory", Settings(**QUICK))
    monkeypatch.setattr("largemargin.data._decoding._CACHE_BYTES", 0)

    train(images, tmp_path / "disk", Settings(**QUICK), workers=workers)

    assert rows(tmp_path / "disk") == rows(tmp_path / "memory")


def test_paper_preset_is_the_authors_recipe(images, tmp_path):
    summary = train(images, tmp_path, Settings(**PRESETS["paper-mnist"]), stop_after=1)

    model = load_run(tmp_path)
    widths = [m.out_channels for m in model.modules() if isinstance(m, torch.nn.Conv2d)]
    assert widths == [64] * 4 + [128] * 3 + [256] * 3
    assert model.head.margin == LSoftmax(4, InverseDecay(1000, 0.000025, 35))
    assert (summary["finished"], summary["planned_steps"]) == (False, 30_000)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_backbones_train_at_any_size(images, tmp_path, name):
    train(images, tmp_path, Settings(**QUICK, backbone=name, image_size=(32, 48)), stop_after=2)

    assert load_run(tmp_path)(torch.zeros(2, 3, 32, 48)).shape == (2, len(CLASSES))


def test_loaded_run_exports_with_any_batch_size(images, tmp_path):
    train(images, tmp_path, Settings(**QUICK))
    model, (samples, _) = load_run(tmp_path), load_samples(images)
    pixels = samples.read(range(30), model.image_format)

    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(model, (pixels[:2],), dynamic_shapes=(batch,)).module()

    torch.testing.assert_close(exported(pixels), model(pixels))
    assert exported(pixels).argmax(1).tolist() == samples.labels.tolist()
