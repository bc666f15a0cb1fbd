import shutil

import numpy as np
import pytest
from PIL import Image
from toy_data import write_images

from largemargin.training import ImageFormat, load_samples, load_splits


def test_clutter_is_skipped_and_names_are_kept(tmp_path, caplog):
    write_images(tmp_path, ["cafe\u0301 noir", "class10", "class2", ".hidden", "__MACOSX"], count=2)
    Image.new("RGB", (30, 20)).save(tmp_path / "class2" / "BIG photo.JPG")
    for name in ("._class2_0001.png", ".DS_Store", "Thumbs.db", "holiday.heic"):
        (tmp_path / "class2" / name).write_text("not an image")
    (tmp_path / "class2" / "loop").symlink_to(tmp_path)

    train = load_splits(tmp_path, test_fraction=0).train

    assert train.class_names == ["caf\u00e9 noir", "class2", "class10"]
    assert np.bincount(train.labels).tolist() == [2, 3, 2]
    assert train.natural_format() == ImageFormat(3, 8, 8)
    assert "holiday.heic" in caplog.text
    assert "Thumbs" not in caplog.text


def test_a_class_is_the_first_folder_that_holds_images(tmp_path):
    write_images(tmp_path, ["Greek/alpha", "Latin/alpha", "Latin/alpha/more"], count=0)
    for folder in ("Greek/alpha", "Latin/alpha", "Latin/alpha/more"):
        Image.new("L", (4, 4)).save(tmp_path / folder / "1.png")

    samples, _ = load_samples(tmp_path)

    assert list(samples.label_names) == ["Greek/alpha", "Latin/alpha", "Latin/alpha"]


@pytest.mark.parametrize("test", ["test", "Val"])
def test_test_folder_is_used_and_matched_by_name(tmp_path, test, caplog):
    write_images(tmp_path / "Train", ["a", "b", "c"], count=3)
    write_images(tmp_path / test, ["c", "new"], count=2, seed=1)

    splits = load_splits(tmp_path)

    assert len(splits.train) == 9
    assert splits.test.labels.tolist() == [2, 2]
    assert "new_0001.png" in caplog.text


def test_train_can_be_a_class(tmp_path):
    write_images(tmp_path, ["bus", "train"])

    assert load_splits(tmp_path).train.class_names == ["bus", "train"]


def test_unlabelled_test_folder_gives_way_to_a_held_out_part(tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path, ["test"])

    assert all(name.startswith("train/") for name in load_splits(tmp_path).test.names)


def test_split_is_stratified_seeded_and_keeps_a_lone_image(tmp_path):
    write_images(tmp_path, ["a", "b"], count=10)
    write_images(tmp_path, [f"lone{i}" for i in range(6)], count=1)

    splits = load_splits(tmp_path)

    assert np.bincount(splits.train.labels).tolist() == [8, 8, 1, 1, 1, 1, 1, 1]
    assert np.bincount(splits.test.labels).tolist() == [2, 2]
    assert not set(splits.train.names) & set(splits.test.names)
    assert list(load_splits(tmp_path).test.names) == list(splits.test.names)
    assert list(load_splits(tmp_path, split_seed=1).test.names) != list(splits.test.names)


def test_held_out_part_is_found_again_in_a_copy_but_not_in_a_namesake(tmp_path):
    splits = load_splits(write_images(tmp_path / "data"), test_fraction=0.3, split_seed=5)
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    namesake = write_images(tmp_path / "other")
    for file in namesake.rglob("*.png"):
        Image.new("L", (9, 9)).save(file)

    samples, split = load_samples(copy, trained_on=splits.record)

    assert (list(samples.names), split) == (list(splits.test.names), "test")
    assert load_samples(namesake, trained_on=splits.record)[1] == "all"


def test_every_corrupt_image_is_named(tmp_path):
    write_images(tmp_path)
    cut = tmp_path / "left" / "left_0002.png"
    cut.write_bytes(cut.read_bytes()[:60])
    (tmp_path / "top" / "empty.jpg").touch()

    with pytest.raises(ValueError, match=r"left_0002\.png.*empty\.jpg"):
        load_samples(tmp_path)[0].prepared(ImageFormat(1, 8, 8))


@pytest.mark.parametrize(("classes", "message"), [([], "no images"), (["a"], "at least 2 classes")])
def test_too_little_data_is_refused(tmp_path, classes, message):
    with pytest.raises(ValueError, match=message):
        load_splits(write_images(tmp_path, classes))
