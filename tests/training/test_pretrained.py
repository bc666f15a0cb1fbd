import json
import logging
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from toy_photos import MEAN, STD, photo, write_backbone, write_photos

from largemargin import load_run
from largemargin.data import Samples, load_samples, read_image
from largemargin.models import PretrainedModel, Whiten
from largemargin.training import RunFolder, Settings, _settings, embed, evaluate, resume, train
from largemargin.training._choice import choose_start

SHORT = {"steps": 12, "precision": "float32"}


@pytest.fixture(autouse=True)
def _no_picture(monkeypatch):
    monkeypatch.setattr("largemargin.plots._figures._project", lambda rows: rows[:, :2].numpy())


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return str(write_backbone(tmp_path_factory.mktemp("backbone")))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """The sizes of the batches that reach a trunk, which starts with an empty cache."""
    monkeypatch.setenv("LARGEMARGIN_CACHE", str(tmp_path / "cache"))
    sizes, features = [], PretrainedModel.features
    monkeypatch.setattr(
        PretrainedModel,
        "features",
        lambda m, images: sizes.append(len(images)) or features(m, images),
    )
    return sizes


def weights(run):
    return load_file(run / "weights.safetensors")


def test_photos_start_frozen_and_the_run_needs_its_source_no_more(
    photos, tmp_path, monkeypatch, caplog
):
    source = write_backbone(tmp_path / "source")
    monkeypatch.setattr(_settings, "DEFAULT_BACKBONE", str(source))
    published = load_file(source / "model.safetensors")["blocks.0.mlp.fc1.weight"].clone()

    with caplog.at_level(logging.INFO):
        summary = train(photos, tmp_path / "run", Settings(**SHORT))
    shutil.rmtree(source)
    model = load_run(tmp_path / "run")

    assert "pretrained backbone, as these look like photos" in caplog.text
    assert summary["test_error"] == 0
    assert torch.equal(model.trunk.blocks[0].mlp.fc1.weight, published)
    assert evaluate(model, load_samples(write_photos(tmp_path / "new", seed=1))[0])["accuracy"] == 1


@pytest.mark.parametrize("size", [(240, 120), (80, 160)])
def test_features_are_those_of_timms_own_preprocessing(photos, backbone, tmp_path, size):
    train(photos, tmp_path / "run", Settings(backbone=backbone, **SHORT))
    model, file = load_run(tmp_path / "run"), tmp_path / "photo.png"
    photo(0.1, 0, size).save(file)
    transform = timm.data.create_transform(
        32, mean=MEAN, std=STD, crop_pct=0.8, interpolation="bicubic"
    )

    pixels = torch.from_numpy(read_image(file, model.image_format))[None]

    assert (model.preprocess(pixels) - transform(Image.open(file))).abs().mean() < 0.01


def test_features_are_computed_once_for_each_picture_and_trunk(
    photos, backbone, tmp_path, computed
):
    settings = Settings(backbone=backbone, **SHORT)
    train(photos, tmp_path / "first", settings)
    assert sum(computed) == 30

    moved = shutil.copytree(photos, tmp_path / "moved")
    train(moved, tmp_path / "second", settings)
    assert sum(computed) == 30
    torch.testing.assert_close(*(weights(tmp_path / run) for run in ("first", "second")))

    photo(0, 99).save(moved / "red/red3.png")
    train(moved, tmp_path / "third", settings)
    assert sum(computed) == 31

    other = str(write_backbone(tmp_path / "other", seed=1))
    train(photos, tmp_path / "fourth", Settings(backbone=other, **SHORT))
    assert sum(computed) == 61


def test_a_damaged_cache_costs_only_time(photos, backbone, tmp_path, computed, caplog):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/features.db").write_bytes(b"not a database" * 100)

    assert train(photos, tmp_path / "run", Settings(backbone=backbone, **SHORT))["test_error"] == 0
    assert "Not using the cache" in caplog.text


def test_few_large_photos_get_a_second_view(backbone, tmp_path, computed):
    photos = write_photos(tmp_path / "photos", count=2, size=(170, 170))

    train(photos, tmp_path / "run", Settings(backbone=backbone, test_fraction=0, **SHORT))

    assert sum(computed) == 12


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_paused_run_resumes_exactly_without_its_source(photos, tmp_path, fine_tune):
    source = write_backbone(tmp_path / "source")
    settings = Settings(backbone=str(source), fine_tune=fine_tune, mirror=True, **SHORT)
    train(photos, tmp_path / "whole", settings)
    train(photos, tmp_path / "paused", settings, stop_after=5)
    shutil.rmtree(source)

    resume(RunFolder.open(tmp_path / "paused"))

    torch.testing.assert_close(
        *(weights(tmp_path / r) for r in ("whole", "paused")), rtol=0, atol=0
    )


def test_fine_tuning_moves_the_trunk_a_little_from_the_frozen_solution(photos, backbone, tmp_path):
    train(photos, tmp_path / "frozen", Settings(backbone=backbone, precision="float32"))
    train(photos, tmp_path / "tuned", Settings(backbone=backbone, fine_tune=True, **SHORT))
    frozen, tuned = weights(tmp_path / "frozen"), weights(tmp_path / "tuned")

    name = "backbone.trunk.blocks.0.mlp.fc1.weight"
    assert not torch.equal(frozen[name], tuned[name])
    for name in (name for name in frozen if name.startswith("backbone") or name == "head.weight"):
        torch.testing.assert_close(tuned[name], frozen[name], rtol=0, atol=2e-3)


def test_missing_weights_name_the_way_without_them(photos, tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", unreachable)

    with pytest.raises(ValueError, match=r"cannot fetch.*dinov2.*no route.*--from-scratch"):
        train(photos, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_folder_of_another_library_is_refused(photos, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Dinov2Model"]}')

    with pytest.raises(ValueError, match="not a timm model"):
        train(photos, tmp_path / "run", Settings(backbone=str(tmp_path)))


@pytest.mark.parametrize(
    "edit", [{"name": "hf-hub:a/b"}, {"options": {"checkpoint_path": "a.pth"}}], ids=str
)
def test_a_run_folder_cannot_choose_what_is_loaded(photos, backbone, tmp_path, edit):
    train(photos, tmp_path, Settings(backbone=backbone, **SHORT))
    description = json.loads((tmp_path / "run.json").read_text())
    description["settings"]["architecture"] |= edit
    (tmp_path / "run.json").write_text(json.dumps(description))

    with pytest.raises(ValueError, match=r"has no architecture|may not include"):
        load_run(tmp_path)


def glyph(seed, side, colours):
    picture = Image.new("RGB", (4 * side, 4 * side), colours[0])
    points = np.random.default_rng(seed).uniform(side, 3 * side, 8).tolist()
    ImageDraw.Draw(picture).line(points, colours[1], width=side // 4)
    return picture.resize((side, side))


@pytest.mark.parametrize(
    ("make", "count", "pretrained"),
    [
        (lambda i: photo(i / 7, i, (120, 90)), 8, True),
        (lambda i: photo(i / 7, i, (92, 112)).convert("L").convert("RGB"), 8, True),
        (lambda i: photo(i / 7, i, (32, 32)), 8, True),
        (lambda i: photo(i / 7, i, (32, 32)), 10_000, False),
        (lambda i: photo(i / 7, i, (16, 16)), 8, False),
        (lambda i: photo(i / 7, i, (16, 60)), 8, False),
        (lambda i: glyph(i, 28, ("black", "white")), 8, False),
        (lambda i: glyph(i, 105, ("ivory", "navy")), 8, False),
    ],
)
def test_the_start_suits_the_images(make, count, pretrained):
    images = np.stack([make(i) for i in range(8)]).transpose(0, 3, 1, 2)
    samples = Samples.from_arrays(images[np.arange(count) % 8])

    assert choose_start(Settings(), samples, samples.natural_format()).pretrained == pretrained


def test_tiny_images_that_the_backbone_cannot_tell_apart_start_from_scratch(
    tmp_path, monkeypatch, caplog
):
    # The classes differ in a rim that the backbone's preprocessing cuts off.
    images = np.random.default_rng(0).integers(0, 100, (60, 24, 24, 3), dtype=np.uint8)
    images[::2, 0] = 255
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(60) % 2)
    monkeypatch.setattr(_settings, "DEFAULT_BACKBONE", str(write_backbone(tmp_path / "source")))
    settings = Settings(steps=30, batch_size=16, augment="none", test_fraction=0.1)

    with caplog.at_level(logging.INFO):
        summary = train(tmp_path / "data.npz", tmp_path / "run", settings)

    assert "so training starts from scratch" in caplog.text
    assert RunFolder.open(tmp_path / "run").settings["backbone"].startswith("residual")
    assert summary["test_error"] == 0


def test_whitening_damps_what_varies_within_classes():
    labels = torch.arange(400) % 4
    features = torch.randn(400, 16) * 0.1 + torch.eye(16)[labels]
    features[:, -1] += torch.randn(400)

    before, after = features.std(0), Whiten(16).fit(features, labels)(features).std(0)

    assert after[-1] / after[0] < 0.5 * before[-1] / before[0]


@pytest.mark.parametrize("frozen", [True, False])
def test_going_on_keeps_the_model_and_each_classs_weights(photos, backbone, tmp_path, frozen):
    start = {"backbone": backbone} if frozen else {"backbone": "small", "image_size": (8, 8)}
    train(photos, tmp_path / "a", Settings("arcface", sub_centers=2, **start, **SHORT))
    more = write_photos(tmp_path / "more", ("red", "cyan", "yellow", "green"), seed=1)

    still = Settings(steps=1, lr=1e-9, precision="float32")
    summary = train(more, tmp_path / "b", still, start_from=tmp_path / "a")
    old, new = load_run(tmp_path / "a"), load_run(tmp_path / "b")

    assert new.class_names == ["cyan", "green", "red", "yellow"]
    assert new.head.margin.scale == old.head.margin.scale
    torch.testing.assert_close(new.head.weight[2:6], old.head.weight[2:])
    torch.testing.assert_close(*(list(model.backbone.parameters()) for model in (old, new)))
    samples, _ = load_samples(more)
    means = embed(new, samples).view(4, 10, -1).mean(1)
    assert (torch.cosine_similarity(means, new.head.weight[::2])[[0, 3]] > 0.9).all()
    assert summary["test_samples"] == 8


def test_going_on_never_tests_on_what_the_earlier_run_trained_on(photos, backbone, tmp_path):
    train(photos, tmp_path / "a", Settings(backbone=backbone, **SHORT))
    more = write_photos(shutil.copytree(photos, tmp_path / "more"), ["pink"])
    settings = Settings(split_seed=5, **SHORT)

    train(more, tmp_path / "b", settings, start_from=tmp_path / "a", stop_after=2)
    resume(RunFolder.open(tmp_path / "b"))

    records = [RunFolder.open(tmp_path / run).data for run in "ab"]
    first, second = ({*load_samples(more, "test", record)[0].names} for record in records)
    assert len(second) == 8
    assert second <= first


def test_going_on_refuses_another_model_and_its_own_folder(photos, backbone, tmp_path):
    train(photos, tmp_path / "a", Settings(backbone=backbone, **SHORT))

    with pytest.raises(ValueError, match="keeps its model"):
        train(photos, tmp_path / "b", Settings(embedding_size=5), start_from=tmp_path / "a")
    with pytest.raises(ValueError, match="must not be the run"):
        train(photos, tmp_path / "a", start_from=tmp_path / "a", overwrite=True)
