"""`python -m benchmarks.quality`, on a task small enough for a test."""

import importlib
import json
from pathlib import Path

import pytest
from toy_data import QUICK, write_features


@pytest.fixture
def quality(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.quality.__main__")


def test_the_table_has_the_spread_and_counts_failures(quality):
    key = {"task": "toy", "backbone": "mlp", "steps": 1500, "margin": "arcface"}
    results = [key | {"error": 0.1, "seconds": 3}, key | {"error": 0.14, "seconds": 5}]

    row = quality.tabulate([*results, key | {"failure": "collapsed"}]).splitlines()[-1]

    assert row == "| toy, mlp, 1,500 steps | arcface | 3 (1 failed) | 12.0 ± 2.8 |  |  |  | 4 |"


def test_an_open_set_is_measured_once_for_each_seed(quality, tmp_path, monkeypatch, capsys):
    write_features(tmp_path / "seen.npz"), write_features(tmp_path / "unseen.npz", classes=6)
    monkeypatch.setitem(quality.TASKS, "toy", quality.Task("seen.npz", "unseen.npz", QUICK))
    log = tmp_path / "log.jsonl"
    arguments = [str(tmp_path), f"--log={log}", "--tasks=toy", "--margins=softmax", "--seeds", "0"]

    quality.main(arguments)
    quality.main([*arguments, "1"])

    results = [json.loads(line) for line in log.read_text().splitlines()]
    assert [result["seed"] for result in results] == [0, 1]
    assert all(result["eer"] < 0.2 and result["recall"] > 0.8 for result in results)
    assert "| toy | softmax | 2 |" in capsys.readouterr().out
