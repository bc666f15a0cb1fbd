"""Turned drawings as further classes: how they are embedded, and when the recipe chooses them."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from largemargin import load_run
from largemargin.training import RunFolder, Settings, _recipe, resume, train
from largemargin.training._augment import embed_turned

pytestmark = pytest.mark.usefixtures("no_picture")


def write_strokes(file, classes=4, count=8):
    """Each class is a line of three strokes, drawn with a shaky hand."""
    rng, images = np.random.default_rng(0), []
    for corners in rng.uniform(2, 14, (classes, 4, 2)).repeat(count, 0):
        image = Image.new("L", (16, 16), 255)
        ImageDraw.Draw(image).line((corners + rng.normal(0, 0.5, (4, 2))).flatten().tolist(), 0)
        images.append(np.asarray(image))
    np.savez(file, images=images, labels=np.arange(classes).repeat(count))
    return file


def chosen(data, out, start_from=None, **settings):
    train(data, out, Settings(**settings), start_from=start_from, stop_after=1)
    return RunFolder.open(out).settings


@pytest.mark.parametrize("width", [6, 9], ids=["square", "oblong"])
def test_a_net_that_follows_the_turns_gives_the_upright_embedding(width):
    images, seen = torch.rand(400, 2, 6, width), []

    def corners(batch):
        seen.append(batch)
        # A square's in the order in which a turn moves them, and an oblong's as they are read.
        rows, columns = (
            ([0, -1, -1, 0], [0, 0, -1, -1]) if width == 6 else ([0, -1] * 2, [0, 0, -1, -1])
        )
        return batch[:, :, rows, columns].mT.flatten(1)

    embeddings = embed_turned(corners, images)

    assert torch.equal(embeddings, corners(images))
    is_upright = (seen[0] == images).flatten(1).all(1)
    assert 160 < is_upright.sum() < 240
    first_pixel = (seen[0][:, 0] == images[:, 0, :1, :1]).nonzero()[:, 1:]
    assert len(first_pixel.unique(dim=0)) == 4


def test_few_drawings_a_class_are_turned_for_longer(tmp_path):
    data = write_strokes(tmp_path / "data.npz", classes=80, count=20)

    turned, upright = chosen(data, tmp_path / "a"), chosen(data, tmp_path / "b", augment="warp")

    assert turned["augment"] == "turn"
    assert turned["steps"] / upright["steps"] == 40 / 25


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (60, {}),
        (8, {"mirror": True}),
        (8, {"epochs": 5}),
        (8, {"embedding_size": 2}),
        (8, {"embedding_size": 130}),
        (8, {"backbone": "small"}),
    ],
    ids=str,
)
def test_other_drawings_stay_upright(tmp_path, count, settings):
    data = write_strokes(tmp_path / "data.npz", count=count)

    assert chosen(data, tmp_path / "run", **settings)["augment"] == "warp"


def test_photos_and_trained_nets_stay_upright(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(32, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "photos.npz", images=noise, labels=np.arange(32) % 4)
    data = write_strokes(tmp_path / "data.npz")

    assert chosen(tmp_path / "photos.npz", tmp_path / "photos")["augment"] == "warp"
    assert chosen(data, tmp_path / "first")["augment"] == "turn"
    assert chosen(data, tmp_path / "next", tmp_path / "first")["augment"] == "warp"


@pytest.mark.parametrize("settings", [{"embedding_size": 30}, {"pretrained": True}], ids=str)
def test_turns_are_refused_where_they_cannot_work(tmp_path, settings):
    with pytest.raises(ValueError, match="turn needs a net from scratch, and an embedding size"):
        chosen(write_strokes(tmp_path / "data.npz"), tmp_path / "run", augment="turn", **settings)


def test_a_run_ends_upright_and_resumes_exactly(tmp_path, monkeypatch):
    data, turned = write_strokes(tmp_path / "data.npz"), []
    settings = Settings(steps=40, batch_size=16, precision="float32")
    train(data, tmp_path / "paused", settings, stop_after=17)
    resume(RunFolder.open(tmp_path / "paused"))
    monkeypatch.setattr(_recipe, "embed_turned", lambda *x: turned.append(1) or embed_turned(*x))

    train(data, tmp_path / "whole", settings)

    assert len(turned) == 30
    whole, paused = (load_run(tmp_path / name).state_dict() for name in ("whole", "paused"))
    torch.testing.assert_close(whole, paused, rtol=0, atol=0)


def test_a_class_may_be_another_one_turned(tmp_path):
    with np.load(write_strokes(tmp_path / "one.npz", classes=1, count=24)) as one:
        images = np.concatenate([np.rot90(one["images"], k, (1, 2)) for k in range(4)])
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(4).repeat(24))
    settings = Settings(augment="turn", steps=80, batch_size=16, precision="float32")

    assert train(tmp_path / "data.npz", tmp_path / "run", settings)["test_error"] == 0
