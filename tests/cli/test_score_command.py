import csv
import io
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from largemargin import load_run
from largemargin.cli import main
from largemargin.evaluation import Roc, score_trials, verify_pairs
from largemargin.training import Settings, train

RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.normal(size=(6, 8)).repeat(5, 0) + RANDOM.normal(size=(30, 8))
COHORT = RANDOM.normal(0.5, size=(20, 8))
NAMES = ["=first", *(f"id{row // 5}/{row}.wav" for row in range(1, 30))]
FIRST, SECOND = np.triu_indices(30, 1)
SAME = FIRST // 5 == SECOND // 5


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("matrix.npz", embeddings=VECTORS, names=NAMES)
    np.savez("by_name.npz", **dict(zip(NAMES, VECTORS[:, None], strict=True)))
    np.savez("cohort.npz", embeddings=COHORT)
    pairs = [f"{NAMES[a]} {NAMES[b]}\n" for a, b in zip(FIRST, SECOND, strict=True)]
    (tmp_path / "bare.txt").write_text("".join(pairs))
    (tmp_path / "trials.txt").write_text("".join(map("{:d} {}".format, SAME.tolist(), pairs)))


@pytest.mark.parametrize("embeddings", ["matrix.npz", "by_name.npz"])
def test_the_report_and_the_scores_are_those_of_python(tmp_path, capsys, embeddings):
    options = "--cohort cohort.npz --top 7 --subtract-mean cohort.npz --p-target 0.05"
    scores = score_trials(VECTORS, FIRST, SECOND, cohort=COHORT, top=7, mean=COHORT.mean(0))
    roc = Roc.from_scores(scores, SAME)

    assert main(f"score {embeddings} trials.txt {options} --json --out scores".split()) == 0

    report = json.loads(capsys.readouterr().out)
    assert (report["eer"], report["min_dcf"]) == pytest.approx((roc.eer, roc.min_dcf(0.05)))
    rows = [line.split() for line in (tmp_path / "scores").read_text().splitlines()]
    assert rows[0][:2] == NAMES[:2]
    np.testing.assert_allclose([float(row[2]) for row in rows], scores, rtol=1e-8)


def test_the_report_states_its_prior_and_csv_keeps_the_labels(capsys):
    assert main(["score", "matrix.npz", "trials.txt", "--out", "scores.csv"]) == 0

    np.testing.assert_array_equal(
        np.loadtxt("scores.csv", delimiter=",", skiprows=1, usecols=3), SAME
    )
    assert "at p_target 0.01" in capsys.readouterr().out


def test_a_list_without_labels_gives_csv_in_which_names_stay_text(capsys):
    assert main(["score", "matrix.npz", "bare.txt"]) == 0

    header, first, *rest = csv.reader(io.StringIO(capsys.readouterr().out))
    assert (header, first[0], len(rest)) == (["enrol", "test", "score"], "'=first", 434)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("matrix.npz trials.txt --out bare.txt", "bare.txt exists"),
        ("matrix.npz trials.txt --top 5", "--top goes with --cohort"),
        ("matrix.npz bare.txt --json", "has no labels"),
        ("trials.txt matrix.npz", "trials.txt is damaged or not an .npz"),
        ("cohort.npz trials.txt", "line 1: no embedding is named '=first'"),
        ("objects.npz trials.txt", "save names with astype(str)"),
        ("other.npz trials.txt", "expected arrays called embeddings and names"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, message):
    np.savez("objects.npz", embeddings=VECTORS, names=np.array(NAMES, dtype=object))
    np.savez("other.npz", vectors=VECTORS)

    assert main(["score", *arguments.split()]) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_evaluate_runs_a_bin_file_with_mirrors_and_without_trained_images(tmp_path, capsys):
    def png(pixels):
        Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()

    pixels = np.random.default_rng(1).integers(256, size=(128, 16, 16), dtype=np.uint8)
    np.savez("set.npz", images=pixels[:8], labels=np.arange(8) % 2)
    train("set.npz", "run", Settings(steps=2, test_fraction=0, precision="float32"))
    same = np.arange(61) % 2 == 0
    images = [*map(png, pixels[8:]), png(pixels[9]), png(pixels[0])]
    (tmp_path / "pairs.bin").write_bytes(pickle.dumps((images, same.tolist())))
    model, batch = load_run("run"), torch.from_numpy(pixels[8:, None])
    both = model.embed(batch) + model.embed(batch.flip(3))
    expected = verify_pairs(both[::2], both[1::2], same[:60], (np.arange(60) - 1).clip(0) // 6)
    capsys.readouterr()

    assert main(["evaluate", "run", "pairs.bin", "--json"]) == 0

    report = json.loads(capsys.readouterr().out)
    assert report["pairs"]["count"] == 60
    assert report["pairs"]["accuracy"] == pytest.approx(expected.accuracy)
    assert report["pairs"]["standard_error"] == pytest.approx(expected.standard_error)
