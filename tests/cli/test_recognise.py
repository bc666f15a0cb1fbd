import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from toy_data import QUICK_OPTIONS, write_features
from toy_photos import HUES, photo, write_backbone, write_photos

from largemargin import load_run
from largemargin.cli import main
from largemargin.data import load_samples
from largemargin.training import embed


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A backbone, photos of three classes, a run on them, and photos of three other classes."""
    root = tmp_path_factory.mktemp("home")
    write_backbone(root / "backbone")
    write_photos(root / "photos")
    write_photos(root / "others", ("yellow", "cyan", "pink"), count=4)
    write_photos(root / "queries", ("yellow", "cyan", "pink"), count=2, seed=1)
    options = ["--out", root / "run", "--backbone", root / "backbone", "--steps=5"]
    assert main(["train", *map(str, (root / "photos", *options))]) == 0
    return root


def test_a_gallery_outlives_its_run_and_takes_and_drops_classes(home, succeed, tmp_path):
    run, gallery = shutil.copytree(home / "run", tmp_path / "run"), tmp_path / "gallery"
    succeed("enroll", home / "others", "--gallery", gallery, "--run", run)
    shutil.rmtree(run)

    assert "12 samples in 3 classes" in succeed("enroll", home / "others", "--gallery", gallery)
    rows = table(succeed("identify", gallery, home / "queries", "--top=2", "--threshold=0.7"))
    assert [row["prediction"] for row in rows] == [row["label"] for row in rows]
    assert all(row["nearest_2"].startswith(str(home / "others" / row["label"])) for row in rows)

    red = home / "photos/red/red0.png"
    succeed("enroll", red, "--name", "=red", "--gallery", gallery)
    assert table(succeed("identify", gallery, red))[0]["prediction"] == "'=red"

    dropped = ["cyan", home / "others/pink/pink0.png"]
    assert "8 samples in 3 classes" in succeed("enroll", "--gallery", gallery, "--remove", *dropped)
    rows = table(succeed("identify", gallery, home / "queries/cyan"))
    assert [list(row) for row in rows] == [["path", "prediction", "score"]] * 2
    assert [row["prediction"] for row in rows] == ["", ""]


def test_a_gallery_needs_no_run_and_refuses_another_model(home, succeed, fail, tmp_path):
    gallery, vectors = tmp_path / "gallery", tmp_path / "vectors.npz"
    succeed("enroll", home / "others", "--gallery", gallery, "--backbone", home / "backbone")
    succeed("embed", home / "run", home / "photos", "--out", vectors)

    rows = table(succeed("identify", gallery, home / "queries", "--threshold=0"))
    assert [row["prediction"] for row in rows] == [row["label"] for row in rows]
    for command in (
        ("enroll", home / "photos", "--gallery", gallery, "--run", home / "run"),
        ("enroll", vectors, "--gallery", gallery),
        ("identify", gallery, vectors),
    ):
        assert "cannot be compared" in fail(*command)
    assert "12 samples" in succeed("enroll", "--gallery", gallery)


def test_embeddings_stand_in_for_their_photos(home, succeed, tmp_path):
    for name in ("others", "queries"):
        succeed("embed", home / "run", home / name, "--out", tmp_path / f"{name}.npz")
    succeed("enroll", home / "others", "--gallery", tmp_path / "a", "--run", home / "run")
    succeed("enroll", tmp_path / "others.npz", "--gallery", tmp_path / "b")

    rows = table(succeed("identify", tmp_path / "a", home / "queries"))
    for name in "ab":
        out = tmp_path / f"{name}.npz"
        succeed("identify", tmp_path / name, tmp_path / "queries.npz", "--out", out)
        assert np.load(out)["scores"] == pytest.approx([float(r["score"]) for r in rows], abs=1e-5)


def test_going_on_repeats_with_resume(home, succeed, fail, tmp_path):
    command = ("train", home / "others", "--out", tmp_path, "--steps=4", "--from")
    succeed(*command, home / "run", "--stop-after=2")

    assert "keeps its settings" in fail(*command, home, "--resume")
    assert "Trained 4 steps" in succeed(*command, home / "run", "--resume")


@pytest.mark.parametrize("kind", ["pretrained", "grey"])
def test_onnx_returns_what_predict_does(home, run, succeed, tmp_path, kind):
    runtime = pytest.importorskip("onnxruntime")
    run = home / "run" if kind == "pretrained" else run
    succeed("export", run, "--out", tmp_path / "model.onnx")
    session, model = runtime.InferenceSession(tmp_path / "model.onnx"), load_run(run)
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])

    assert names == model.class_names
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    for count, size in ((1, (301, 200)), (3, (20, 27)), (6, model.image_format.shape[1:])):
        (folder := tmp_path / str(count)).mkdir()
        for i, hue in enumerate(list(HUES.values())[:count]):
            photo(hue + 0.1, i, size).save(folder / f"{i}.png")
        images = np.stack([Image.open(file) for file in sorted(folder.iterdir())])

        embeddings, probabilities, prediction = session.run(None, {"images": images})

        # A pixel that falls halfway between two levels may be rounded the other way.
        rows = table(succeed("predict", run, folder))
        assert prediction.tolist() == [row["prediction"] for row in rows]
        assert probabilities.max(1) == pytest.approx(
            [float(r["probability"]) for r in rows], abs=5e-3
        )
        np.testing.assert_allclose(embeddings, embed(model, load_samples(folder)[0]), atol=0.02)


def test_onnx_takes_feature_vectors(succeed, fail, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    data, run, file = write_features(tmp_path / "a.npz"), tmp_path / "run", tmp_path / "a.onnx"
    succeed("train", data, "--out", run, "--margin=arcface", "--sub-centers=2", *QUICK_OPTIONS)
    succeed("export", run, "--out", file)

    inputs = {"features": np.load(data)["features"].astype(np.float32)}
    _, probabilities, _ = runtime.InferenceSession(file).run(None, inputs)

    expected = [float(row["probability"]) for row in table(succeed("predict", run, data))]
    assert probabilities.max(1) == pytest.approx(expected, abs=1e-5)
    assert "--overwrite" in fail("export", run, "--out", file)
