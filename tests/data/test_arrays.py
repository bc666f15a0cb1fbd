import gzip
import struct

import numpy as np
import pytest

from largemargin.training import load_samples, load_splits

IMAGES = np.arange(4 * 2 * 3, dtype=np.uint8).reshape(4, 2, 3)
LABELS = np.array([10, 2, 2, 10], dtype=np.uint8)


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def mnist(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(IMAGES[:1] + 1))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(LABELS[:1]))
    return tmp_path


def test_idx_files_keep_their_parts_and_label_values(mnist):
    splits = load_splits(mnist)

    np.testing.assert_array_equal(splits.train.inputs[:, 0], IMAGES)
    assert splits.train.class_names == ["2", "10"]
    assert splits.test.labels.tolist() == [1]
    assert len(load_samples(mnist, "all")[0]) == 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-labels-idx1-ubyte", idx(LABELS)[:-1], "should hold 4 values"),
        ("train-labels-idx1-ubyte", idx(LABELS[:3]), "4 samples but 3 labels"),
        ("train-labels-idx1-ubyte", b"<html>Not found</html>", "not an IDX file"),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES), mtime=0)[:20], "damaged"),
        ("emnist-train-labels-idx1-ubyte", idx(LABELS), "several IDX data sets"),
    ],
)
def test_bad_idx_files_are_refused(mnist, name, content, message):
    (mnist / name).write_bytes(content)

    with pytest.raises(ValueError, match=message):
        load_splits(mnist)


@pytest.mark.parametrize(
    ("train", "test", "names", "coarse"),
    [
        ("data_batch_1.bin", "test_batch.bin", "batches.meta.txt", b""),
        ("train.bin", "test.bin", "fine_label_names.txt", b"\x07"),
    ],
)
def test_cifar_records_are_a_label_and_three_planes(tmp_path, train, test, names, coarse):
    red, blue = bytes([255] * 1024 + [0] * 2048), bytes([0] * 2048 + [255] * 1024)
    (tmp_path / train).write_bytes(coarse + b"\0" + red + coarse + b"\1" + blue)
    (tmp_path / test).write_bytes(coarse + b"\1" + b"\1" + blue[1:])
    (tmp_path / names).write_text("rose\nocean\n\n")

    splits = load_splits(tmp_path)

    assert list(splits.train.label_names) == ["rose", "ocean"]
    assert splits.test.inputs[0, :, 5, 5].tolist() == [0, 0, 255]
    (tmp_path / test).write_bytes(blue)
    with pytest.raises(ValueError, match="cut short"):
        load_splits(tmp_path)


def test_npz_in_keras_layout(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=LABELS[:, None] * 1.0, X_test=IMAGES[:2])

    train, test = (load_samples(tmp_path / "a.npz", split)[0] for split in ("train", "test"))

    assert list(train.label_names) == ["10", "2", "2", "10"]
    assert test.inputs.shape == (2, 1, 2, 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": np.eye(2)}, "named features and labels"),
        ({"features": np.eye(2)}, "has no labels"),
        ({"features": [[1, 2], [np.nan, 1]], "labels": [0, 1]}, "row 1 .* not finite"),
        ({"features": np.eye(2), "labels": np.eye(2)}, r"shape \(N,\)"),
        ({"features": np.eye(2), "labels": [0.5, 1]}, "whole numbers"),
        ({"features": np.eye(2), "labels": np.array(["a", "b"], object)}, r"astype\(str\)"),
    ],
)
def test_bad_archives_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)

    with pytest.raises(ValueError, match=message):
        load_splits(tmp_path / "a.npz")
