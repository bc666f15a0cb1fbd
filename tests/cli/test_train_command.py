import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from toy_data import QUICK_OPTIONS, write_features, write_images

from largemargin import (
    ArcFace,
    CosFace,
    Curricular,
    InterTopK,
    InverseDecay,
    LSoftmax,
    SelfPaced,
    SphereFace2,
    load_run,
)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_run_folder_is_complete(run):
    assert set(contents(run)) == {
        *("run.json", "metrics.csv", "mistakes.html", "summary.json", "features.png"),
        *("checkpoint.safetensors", "weights.safetensors", "samples.safetensors"),
    }
    assert json.loads((run / "summary.json").read_text())["test_error"] == 0
    assert len({file.stat().st_mode for file in run.iterdir()}) == 1


@pytest.mark.parametrize(
    ("options", "margin"),
    [
        ("--m 2 --anneal inverse:10,0.1,2", LSoftmax(2, InverseDecay(10, 0.1, 2))),
        (
            "--margin CosFace --m .2 --scale 8 --margin-option detach-margin=True",
            CosFace(0.2, 8, detach_margin=True),
        ),
        ("--margin arcface --scale auto --anneal self-paced", ArcFace().for_classes(3)),
        ("--preset paper-cifar10 --m 3 --epochs 1", LSoftmax(3, InverseDecay(1000, 2e-5, 45))),
    ],
)
def test_options_reach_the_margin(succeed, images, tmp_path, options, margin):
    command = ["train", images, "--out", tmp_path, *options.split()]

    succeed(*command, "--stop-after", 1)
    succeed(*command, "--stop-after", 2, "--resume")

    assert load_run(tmp_path).head.margin == margin


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--margin arcface --rivals Inter-Top-K:2", {"rivals": InterTopK(2, 0.06)}),
        ("--margin cosface --rivals curricular", {"rivals": Curricular()}),
        (
            "--margin sphereface2 --margin-option warmup_delay=2",
            {"margin": SphereFace2(warmup_delay=2).for_classes(3)},
        ),
        ("--margin normface --learn-scale --bias", {"learn_scale": True, "has_bias": True}),
    ],
)
def test_options_reach_the_head_and_a_resumed_run_is_an_unbroken_one(
    succeed, images, tmp_path, options, settings
):
    command = ["train", images, *options.split(), "--steps", 6, "--out"]

    succeed(*command, tmp_path / "whole")
    succeed(*command, tmp_path / "broken", "--stop-after", 3)
    succeed(*command, tmp_path / "broken", "--resume")

    whole, broken = (load_run(tmp_path / name).head for name in ("whole", "broken"))
    assert {name: getattr(broken, name) for name in settings} == settings
    torch.testing.assert_close(broken.state_dict(), whole.state_dict())


def test_logit_adjustment_follows_the_training_frequencies(succeed, tmp_path):
    labels = np.repeat([0, 1], [30, 10])
    x = np.random.default_rng(0).normal(labels[:, None], size=(40, 4))
    np.savez(
        tmp_path / "data.npz", x_train=x, y_train=labels, x_test=x[::9] + 1, y_test=labels[::9]
    )

    succeed(
        "train",
        tmp_path / "data.npz",
        "--out",
        tmp_path / "run",
        "--logit-adjustment",
        0.5,
        "--steps",
        2,
    )

    offsets = load_run(tmp_path / "run").head.class_offset
    assert offsets.tolist() == pytest.approx([0.5 * math.log(0.75), 0.5 * math.log(0.25)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rivals hard", "rivals must be inter-top-k"),
        ("--rivals mv", "rivals must go with a normalised margin"),
        ("--m 2.5", "m must be"),
        ("--m four", "m must be"),
        ("--margin arcfase", "must be one of softmax"),
        ("--margin softmax --m 4", "has no settings"),
        ("--scale 30", "lsoftmax has no setting scale"),
        ("--anneal inverse:1000", "anneal must be"),
        ("--epochs 0", "epochs must be"),
        ("--epochs 2 --steps 5", "not both"),
        ("--epochs two", "invalid int"),
        ("--batch-size 1", "batch_size must be"),
        ("--lr nan", "lr must be"),
        ("--image-size 2", "image_size must be"),
        ("--test-fraction 20", "test_fraction must be"),
        ("--label-smoothing 2", "label_smoothing"),
        ("--augment flip", "augment must be one of"),
        ("--backbone mlp", "does not suit"),
        ("--backbone hf-hub:some/model", "backbone"),
        ("--pretrained --backbone small", "needs a timm model"),
        ("--preset paper", "preset must be one of"),
        ("--device gpu", "cannot use the device gpu"),
        ("--weights a.caffemodel", "only to a Caffe solver"),
        ("--stop-after 0", "at least 1"),
        ("--test-data nowhere", "no such file or folder: nowhere"),
    ],
)
def test_mistake_is_one_line_and_costs_no_run(fail, images, run, tmp_path, options, message):
    old = shutil.copytree(run, tmp_path / "run")

    assert message in fail("train", images, "--out", old, "--overwrite", *options.split())
    assert contents(old) == contents(run)


def test_corrupt_image_is_named_before_anything_is_written(fail, tmp_path):
    (write_images(tmp_path / "data") / "top" / "broken.png").write_bytes(b"\x89PNG")

    assert "broken.png" in fail("train", tmp_path / "data", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_run_is_replaced_only_on_request_and_only_its_own_files(
    succeed, fail, images, run, tmp_path
):
    old = shutil.copytree(run, tmp_path / "run")
    command = ["train", write_features(old / "my.npz"), "--out", old, *QUICK_OPTIONS]

    assert "--overwrite" in fail(*command)
    assert load_run(old).image_format is not None
    succeed(*command, "--overwrite")

    assert load_run(old).image_format is None
    assert (old / "my.npz").exists()


@pytest.mark.parametrize("name", ["metrics.csv", "run.json"])
@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_folder_that_is_not_a_run_is_left_alone(fail, images, tmp_path, name, flag):
    (tmp_path / name).write_text("{}")

    assert "not" in fail("train", images, "--out", tmp_path, flag)
    assert contents(tmp_path) == {name: b"{}"}


def test_run_inside_its_data_folder_does_not_become_a_class(succeed, tmp_path):
    command = ["train", write_images(tmp_path), "--out", tmp_path / "run", *QUICK_OPTIONS]

    assert "Paused after 4 of 30" in succeed(*command, "--resume", "--stop-after", 4)
    assert "Trained 30" in succeed("train", "--out", tmp_path / "run", "--resume")


@pytest.mark.parametrize("option", ["--m=3", "--lr=0.5", "--margin=arcface", "--epochs=2"])
def test_resume_refuses_other_settings(fail, run, option):
    assert "keeps its settings" in fail("train", "--out", run, "--resume", option)


def test_solver_refuses_options_that_it_would_ignore(fail, tmp_path):
    assert "--lr does not apply" in fail("train", "solver.prototxt", "--out", tmp_path, "--lr", 1)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_missing_caffe_extra_gives_its_install_line():
    result = run_python(
        "import sys; sys.modules['google'] = None; from largemargin.cli import main;"
        "main(['train', 'solver.prototxt', '--out', 'unused'])"
    )

    assert result.stderr.count('pip install ".[caffe]"') == 1
    assert "Traceback" not in result.stderr


def test_help_needs_neither_torch_nor_numpy():
    result = run_python(
        "import sys; sys.modules.update(torch=None, numpy=None); from largemargin.cli import main;"
        "main(['train', '--help'])"
    )

    assert result.returncode == 0
    assert "--anneal" in result.stdout


@pytest.mark.parametrize(
    ("options", "recorded", "margin"),
    [
        (
            "--anneal self-paced",
            {"m": 4, "anneal": "self-paced:5.0"},
            LSoftmax(4, SelfPaced(5, math.inf)),
        ),
        ("--margin arcface", {"m": 0.5, "scale": 64.0, "easy_margin": False}, ArcFace(0.5, 64)),
    ],
)
def test_a_run_keeps_the_defaults_of_the_first_release(
    succeed, images, tmp_path, options, recorded, margin
):
    command = ["train", images, "--out", tmp_path, *options.split()]
    succeed(*command, "--stop-after", 1)
    description = json.loads((tmp_path / "run.json").read_text())
    description["settings"]["margin_options"] = {
        "warmup_steps": 0,
        "detach_margin": False,
        **recorded,
    }
    (tmp_path / "run.json").write_text(json.dumps(description))

    succeed(*command, "--stop-after", 2, "--resume")

    assert load_run(tmp_path).head.margin == margin


def test_an_lmdb_is_trained_on_and_its_held_out_part_found_again(succeed, tmp_path):
    pytest.importorskip("lmdb")
    data = Path(__file__).parents[1] / "caffe" / "nets" / "lsoftmax_lmdb" / "test_lmdb"

    succeed("train", data, "--out", tmp_path, *QUICK_OPTIONS, "--stop-after=1")
    succeed("train", "--out", tmp_path, "--resume", "--stop-after=2")

    report = json.loads(succeed("evaluate", tmp_path, data, "--json"))
    assert (report["split"], report["samples"]) == ("test", 8)
