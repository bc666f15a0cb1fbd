import json
import subprocess
import sys

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from toy_data import QUICK, QUICK_OPTIONS, write_features

from largemargin import MarginHead, load_run
from largemargin._core import options as _options
from largemargin.training import (
    RunFolder,
    Settings,
    _loop,
    _recipe,
    _shards,
    _tensor_files,
    resume,
    train,
)

# The classes split unevenly, and Adam has state both with and without a row for each class.
RECIPE = {**QUICK, "steps": 12, "optimizer": "adamw", "lr": 0.02, "sub_centers": 2}
RECIPE |= {"bias": True}


class NoWholeHead(TorchDispatchMode):
    """Fails at any new tensor that has as many rows as the head, and as wide."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        is_new = isinstance(result, torch.Tensor) and not (op.is_view or op._schema.is_mutable)
        assert not is_new or result.is_meta or result.shape != self.shape, op
        return result


def train_every_way(rank, data, more, root):
    _loop._Loop._draw_features = lambda self: None
    _recipe._LARGE_HEAD, _tensor_files._PIECE_BYTES, _shards._PIECE_ROWS = 1, 1024, 16
    _options._CACHED_WEIGHTS = 0
    train(data, root / "copied", Settings(**RECIPE))
    train(more, root / "copied-on", Settings(**RECIPE), start_from=root / "copied")
    sharded = Settings(**RECIPE, sharded=True)
    train(more, root / "sharded-on", sharded, start_from=root / "copied")
    train(data, root / "sharded", sharded)
    train(data, root / "paused", sharded, stop_after=5)
    with NoWholeHead(load_run(root / "copied").head.weight.shape):
        train(data, root / "resumed", sharded, stop_after=11)
        resume(RunFolder.open(root / "resumed"))
        load_run(root / "resumed")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    data, more = (write_features(root / f"{count}.npz", classes=count) for count in (17, 21))
    on_ranks(2, train_every_way, data, more, root)
    return root


def checkpoint(run):
    tensors = load_file(run / "checkpoint.safetensors")
    del tensors["progress/seconds"]
    return tensors


@pytest.mark.parametrize("names", [("sharded", "copied"), ("sharded-on", "copied-on")])
def test_sharding_changes_neither_the_result_nor_the_files(runs, names):
    scores = [json.loads((runs / name / "summary.json").read_text())["test_loss"] for name in names]

    torch.testing.assert_close(
        *(checkpoint(runs / name) for name in names), rtol=1e-3, atol=1e-4, check_dtype=False
    )
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_sharded_run_resumes_exactly(runs):
    first, second = checkpoint(runs / "resumed"), checkpoint(runs / "sharded")

    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.usefixtures("no_picture")
def test_one_process_can_finish_a_sharded_run(runs):
    summary = resume(RunFolder.open(runs / "paused"))

    assert summary["finished"]
    assert summary["test_error"] < 0.3


def test_a_sharded_runs_model_predicts_from_its_file(runs):
    models = [load_run(runs / name) for name in ("sharded", "copied")]
    x = torch.randn(5, *models[0].preprocess.input_shape)

    assert isinstance(models[0].head, MarginHead)
    torch.testing.assert_close(*(model(x) for model in models), rtol=1e-3, atol=1e-3)
    assert (runs / "sharded/mistakes.html").is_file()


def fail_to_write(rank, file):
    def full_disk():
        raise OSError("No space left on device")

    _tensor_files._PIECE_BYTES = 8
    tensors = {
        "rows": _tensor_files.Split.of(torch.full((3 * rank, 2), rank)),
        "one": torch.ones(()),
    }
    with pytest.raises(OSError, match="No space left"):
        _tensor_files.write_tensors(full_disk, tensors)
    _tensor_files.write_tensors(lambda: file.open("wb"), tensors)


def test_a_failed_save_fails_in_every_process_and_the_next_is_whole(tmp_path):
    on_ranks(3, fail_to_write, tmp_path / "file")

    assert load_file(tmp_path / "file")["rows"].tolist() == [[1, 1]] * 3 + [[2, 2]] * 6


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
