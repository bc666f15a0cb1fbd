"""A sample is known by its content."""

import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from toy_data import write_images

from largemargin.data import load_samples, load_splits, reload_splits


def pictures(samples):
    rows = samples.read(range(len(samples)), samples.natural_format())
    return [row[0].numpy().tobytes() for row in rows]


def with_a_comment(image, path):
    comment = PngImagePlugin.PngInfo()
    comment.add_text("Comment", "again")
    image.save(path, pnginfo=comment)


@pytest.mark.parametrize(
    "copy",
    [
        lambda image, path: image.save(path),
        lambda image, path: image.convert("RGB").save(path.with_suffix(".bmp")),
        lambda image, path: Image.fromarray(np.asarray(image) * np.uint16(257)).save(path),
        with_a_comment,
    ],
)
def test_a_copy_of_a_training_image_is_not_tested_on(tmp_path, caplog, copy):
    write_images(tmp_path / "train", count=3)
    write_images(tmp_path / "test", count=1, seed=1)
    with Image.open(tmp_path / "train/top/top_0002.png") as image:
        copy(image, tmp_path / "test/top/copy.png")

    splits = load_splits(tmp_path)

    assert (len(splits.train), len(splits.test)) == (9, 3)
    assert "also in the training part: test/top/copy" in caplog.text


def test_copies_are_held_out_together_and_none_is_lost(tmp_path):
    for file in [*write_images(tmp_path).rglob("*.png")]:
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))

    splits = load_splits(tmp_path)

    assert (len(splits.train), len(splits.test)) == (48, 12)
    assert not set(pictures(splits.train)) & set(pictures(splits.test))


def test_an_image_in_two_classes_is_named_and_never_held_out(tmp_path, caplog):
    write_images(tmp_path, count=4)
    shutil.copy(tmp_path / "left/left_0001.png", tmp_path / "top/twin.png")

    splits = load_splits(tmp_path, test_fraction=0.7)

    assert {"left/left_0001.png", "top/twin.png"} <= set(splits.train.names)
    assert "another label: top/twin.png (of left/left_0001.png)" in caplog.text


def test_repeated_feature_rows_do_not_leak(tmp_path):
    rows = np.random.default_rng(0).normal(size=(8, 3))
    np.savez(tmp_path / "a.npz", x=rows[:6], y=np.arange(6) % 2)
    np.savez(tmp_path / "b.npz", x=rows[4:].astype(np.float32), y=np.arange(4) % 2)

    test = load_splits(tmp_path / "a.npz", test_data=tmp_path / "b.npz").test

    assert list(test.names) == [2, 3]


def test_trained_samples_are_left_out_whatever_became_of_them(tmp_path):
    splits = load_splits(write_images(tmp_path / "data"))
    other = write_images(tmp_path / "other", count=1, seed=1)
    expected = pictures(splits.test) + pictures(load_samples(other)[0])
    for number, file in enumerate((tmp_path / "data").rglob("*.png")):
        with Image.open(file) as image:
            image.save(other / file.parent.name / f"{number}.{('png', 'bmp')[number % 2]}")

    samples, split = load_samples(other, trained_on=splits.record)

    assert (sorted(pictures(samples)), split) == (sorted(expected), "test")
    assert len(load_samples(other, "train", splits.record)[0]) == 24


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: Image.new("L", (8, 8)).save(root / "train/top/top_0002.png"), "top_0002"),
        (lambda root: Image.new("L", (8, 8)).save(root / "test/top/top_0001.png"), "test samples"),
        (lambda root: (root / "test/top/top_0001.png").unlink(), "2 test samples, not 3"),
        (lambda root: shutil.rmtree(root / "test"), "divided in another way"),
        (lambda root: (root / "test/top/top_0001.png").rename(root / "test/right/z.png"), "labels"),
    ],
)
def test_any_change_in_either_part_is_noticed(tmp_path, change, message):
    write_images(tmp_path / "train", count=3)
    write_images(tmp_path / "test", count=1, seed=1)
    record = load_splits(tmp_path).record
    assert len(reload_splits(record).train) == 9

    change(tmp_path)

    with pytest.raises(ValueError, match=f"is not the data .*{message}"):
        reload_splits(record)


def test_each_image_is_decoded_once(tmp_path, monkeypatch):
    write_images(tmp_path)
    load, decoded = PngImagePlugin.PngImageFile.load_end, []
    monkeypatch.setattr(
        PngImagePlugin.PngImageFile, "load_end", lambda image: decoded.append(load(image))
    )

    splits = load_splits(tmp_path)
    splits.train.read(range(24), splits.image_format)

    assert len(decoded) == 30
