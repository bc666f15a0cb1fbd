import json
import subprocess
import sys

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from toy_data import QUICK, QUICK_OPTIONS, write_features

from largemargin.training import RunFolder, Settings, _loop, _recipe, resume, train

# Five classes split unevenly, and Adam has state both with and without a row for each class.
RECIPE = {**QUICK, "steps": 12, "optimizer": "adamw", "lr": 0.02, "sub_centers": 2}
RECIPE |= {"bias": True}


def train_every_way(rank, data, root):
    _loop._Loop._draw_features = lambda self: None
    build, rows = _recipe._build_optimizer, []

    def count_rows(model, settings):
        rows.append(len(model.head.weight))
        return build(model, settings)

    _recipe._build_optimizer = count_rows
    train(data, root / "copied", Settings(**RECIPE))
    train(data, root / "sharded", Settings(**RECIPE, sharded=True))
    assert rows == [10, (6, 4)[rank]]
    for name in ("resumed", "paused"):
        train(data, root / name, Settings(**RECIPE, sharded=True), stop_after=5)
    resume(RunFolder.open(root / "resumed"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    on_ranks(2, train_every_way, write_features(root / "data.npz", classes=5), root)
    return root


def checkpoint(run):
    tensors = load_file(run / "checkpoint.safetensors")
    del tensors["progress/seconds"]
    return tensors


def test_sharding_changes_neither_the_result_nor_the_files(runs):
    names = ("sharded", "copied")
    scores = [json.loads((runs / name / "summary.json").read_text())["test_loss"] for name in names]

    torch.testing.assert_close(*(checkpoint(runs / name) for name in names), rtol=1e-3, atol=1e-4)
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_sharded_run_resumes_exactly(runs):
    first, second = checkpoint(runs / "resumed"), checkpoint(runs / "sharded")

    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.usefixtures("no_picture")
def test_one_process_can_finish_a_sharded_run(runs):
    summary = resume(RunFolder.open(runs / "paused"))

    assert summary["finished"]
    assert summary["test_error"] < 0.3


def test_sharding_needs_several_processes(features, tmp_path):
    with pytest.raises(ValueError, match="torchrun --nproc-per-node"):
        train(features, tmp_path, Settings(sharded=True))


def test_command_runs_under_torchrun(images, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "largemargin", "train", images, "--out", tmp_path, "--sharded", "-m", "2"]

    result = subprocess.run(
        [*launch, "--local-addr=127.0.0.1", *command, *QUICK_OPTIONS, "--device=cpu"],
        capture_output=True,
        text=True,
        check=False,
    )

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Test error 0.00%") == 1
