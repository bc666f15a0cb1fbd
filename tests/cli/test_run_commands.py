import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_curve
from sklearn.metrics.pairwise import cosine_similarity
from toy_data import QUICK_OPTIONS, write_features, write_images

from largemargin._progress import progress
from largemargin.cli import main


def test_evaluate_scores_only_what_the_run_held_out(succeed, run, images):
    report = json.loads(succeed("evaluate", run, images, "--json"))
    summary = json.loads((run / "summary.json").read_text())

    assert (report["split"], report["samples"]) == ("test", 6)
    assert report["accuracy"] == 1 - summary["test_error"]
    assert "30 in 3 classes" in succeed("evaluate", run, images, "--split", "all")


def test_metrics_of_unseen_classes_agree_with_scikit_learn(succeed, run, tmp_path):
    # These three classes look alike, so the scores overlap.
    data = write_images(tmp_path / "data", ["x", "y", "z"], count=15)
    succeed("embed", run, data, "--out", tmp_path / "out.npz")

    report = json.loads(succeed("evaluate", run, data, "--json", "--far", "0.1"))

    saved = np.load(tmp_path / "out.npz")
    cosines, labels = cosine_similarity(saved["embeddings"].astype(float)), saved["labels"]
    pairs = np.triu_indices(len(labels), 1)
    far, tar, _ = roc_curve(
        (labels[:, None] == labels)[pairs], cosines[pairs], drop_intermediate=False
    )
    np.fill_diagonal(cosines, -2)
    assert (report["accuracy"], report["known_samples"]) == (None, 0)
    assert report["eer"] == pytest.approx(far[np.abs(far + tar - 1).argmin()], abs=0.005)
    assert report["tar_at_far"]["0.1"] == pytest.approx(tar[far <= 0.1].max(), abs=0.005)
    assert report["recall_at_1"] == pytest.approx((labels[cosines.argmax(1)] == labels).mean())


def test_accuracy_matches_classes_by_name(succeed, run, tmp_path):
    data = write_images(tmp_path, ["a stranger", "top"], seed=1)

    report = json.loads(succeed("evaluate", run, data, "--json"))

    assert (report["accuracy"], report["known_samples"], report["samples"]) == (1, 10, 20)


def test_pairs_file_runs_the_fold_protocol(succeed, run, images, tmp_path):
    folds = (f"left\t{i}\t{i + 1}\nleft\t{i}\tright\t{i}\n" for i in range(1, 10))
    (tmp_path / "pairs.txt").write_text("9\t1\n" + "".join(folds))

    text = succeed("evaluate", run, images, "--pairs", tmp_path / "pairs.txt", "--split=all")

    assert "100.00% +- 0.00% on 18 pairs in 9 folds" in text


def test_predict_lists_the_top_classes(succeed, run, images):
    rows = list(csv.DictReader(io.StringIO(succeed("predict", run, images, "--top", 3))))

    assert len(rows) == 30
    for row in rows:
        assert row["prediction"] == row["label"] == row["path"].split("/")[0]
        shares = [float(row[f"probability{suffix}"]) for suffix in ("", "_2", "_3")]
        assert shares == sorted(shares, reverse=True)
        assert sum(shares) == pytest.approx(1, abs=1e-5)


def test_predict_takes_one_image_of_any_size(succeed, run, images, tmp_path):
    with Image.open(images / "top" / "top_0001.png") as image:
        image.convert("RGB").resize((100, 60)).save(tmp_path / "photo.jpg")

    succeed("predict", run, tmp_path / "photo.jpg", "--out", tmp_path / "out.npz")

    assert np.load(tmp_path / "out.npz")["predictions"].tolist() == [["top"]]


def test_csv_cells_cannot_become_formulas(succeed, run, tmp_path):
    write_images(tmp_path, ["=1+1", "-1", 'a,"b"'], count=1)

    rows = list(csv.DictReader(io.StringIO(succeed("predict", run, tmp_path))))

    assert [row["label"] for row in rows] == ["-1", "'=1+1", 'a,"b"']


def test_embeddings_are_the_same_in_both_formats_and_can_be_trained_on(
    succeed, run, images, tmp_path
):
    for name in ("out.csv", "out.npz"):
        succeed("embed", run, images, "--normalize", "--out", tmp_path / name)

    table = np.loadtxt(tmp_path / "out.csv", "f4", delimiter=",", skiprows=1, usecols=range(2, 10))
    np.testing.assert_array_equal(table, np.load(tmp_path / "out.npz")["embeddings"])
    np.testing.assert_allclose(np.linalg.norm(table, axis=1), 1, rtol=1e-5)
    command = ["train", tmp_path / "out.npz", "--out", tmp_path / "second", *QUICK_OPTIONS]
    assert "Test error 0.00%" in succeed(*command)


def test_existing_output_is_kept_unless_told(succeed, fail, run, images, tmp_path):
    (file := tmp_path / "labels.csv").write_text("precious")

    assert "--overwrite" in fail("predict", run, images, "--out", file)
    assert file.read_text() == "precious"
    succeed("predict", run, images, "--out", file, "--overwrite")
    assert file.read_text().startswith("path,label,prediction,probability\n")


def test_plot_draws_a_run_and_a_schedule(succeed, run, tmp_path):
    succeed("plot", run, "--out", tmp_path)
    succeed("plot", "--anneal", "inverse:1000,0.12,1,5", "--out", tmp_path / "lambda.png")

    names = {file.stem for file in tmp_path.iterdir()}
    assert names == {"curves", "features", "angles", "roc", "lambda"}
    for file in tmp_path.iterdir():
        with Image.open(file) as image:
            assert np.asarray(image).std() > 10


def test_mistakes_name_their_cause(fail, run, images, tmp_path):
    features = write_features(tmp_path / "features.npz")

    assert "not a run folder" in fail("evaluate", images, run)
    assert "no labels" in fail("evaluate", run, images / "top")
    assert "takes images" in fail("evaluate", run, features)
    assert "false accept rates" in fail("evaluate", run, images, "--far", 5)
    assert "has 3 classes" in fail("predict", run, images, "--top", 4)
    assert ".csv or .npz" in fail("embed", run, images, "--out", tmp_path / "out.txt")
    assert "either RUN" in fail("plot")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda old: old[:-9], "is damaged"),
        ("run.json", lambda old: old[:-9], "is damaged"),
        ("run.json", lambda old: old.replace(b'version": 2', b'version": 3'), "Upgrade"),
        ("run.json", lambda old: old.replace(b'size": 8', b'size": 9'), "does not fit"),
    ],
)
def test_damaged_or_newer_run_is_refused(fail, run, images, tmp_path, name, change, message):
    file = shutil.copytree(run, tmp_path / "run") / name
    file.write_bytes(change(file.read_bytes()))

    assert message in fail("evaluate", file.parent, images)


def test_evaluate_leaves_out_training_samples_after_the_data_has_grown(
    succeed, run, images, tmp_path
):
    data = shutil.copytree(images, tmp_path / "data")
    Image.new("L", (8, 8), 99).save(data / "top" / "a new one.png")

    assert json.loads(succeed("evaluate", run, data, "--json"))["samples"] == 7


def test_evaluate_refuses_data_that_was_all_trained_on(succeed, fail, images, tmp_path):
    succeed("train", images, "--out", tmp_path, "--test-fraction=0", *QUICK_OPTIONS)

    assert "--split train" in fail("evaluate", tmp_path, images)
    assert "30 in 3 classes, train split" in succeed("evaluate", tmp_path, images, "--split=train")


def test_pairs_of_paths_need_no_labels_and_lose_the_trained_ones(succeed, run, images, tmp_path):
    for file in write_images(tmp_path / "new", ["left", "top"], count=4, seed=1).rglob("*.png"):
        shutil.copy(file, tmp_path)
    shutil.rmtree(tmp_path / "new")
    trained = next(csv.DictReader(io.StringIO(succeed("predict", run, images, "--split=train"))))
    shutil.copy(images / trained["path"], tmp_path / "seen.png")
    lines = [
        f"left_000{i}.png left_000{i + 1}.png 1\nleft_000{i}.png top_000{i}.png 0\n"
        for i in (1, 2, 3)
    ]
    (tmp_path / "pairs.txt").write_text("seen.png left_0001.png 0\n" + "".join(lines))

    text = succeed("evaluate", run, tmp_path, "--pairs", tmp_path / "pairs.txt")

    assert "100.00% +- 0.00% on 6 pairs in 3 folds" in text


@pytest.mark.parametrize("name", ["curves.png", "roc.png", "lambda.png"])
def test_plot_keeps_pictures_that_are_not_its_own(fail, run, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("precious")

    line = fail("plot", *(["--anneal", 5] if name == "lambda.png" else [run, "--out", tmp_path]))

    assert f"{name} exists" in line
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_pictures_of_other_data_get_names_of_their_own(succeed, fail, run, tmp_path):
    copy, other = shutil.copytree(run, tmp_path / "run"), write_images(tmp_path / "new", seed=1)

    succeed("plot", copy, other)

    assert (copy / "features.png").read_bytes() == (run / "features.png").read_bytes()
    assert "features-new.png exists" in fail("plot", copy, other)


def test_long_work_shows_its_progress_in_a_log_too(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(progress.__kwdefaults__, "delay", 0)

    main(["evaluate", str(run), str(write_images(tmp_path, seed=1))])

    log = capsys.readouterr().err
    for work in ("Listing files", "Checking images", "Embedding", "Classifying", "Comparing pairs"):
        assert work in log
