import io
import json
import pickle
import shutil
from itertools import islice

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

from largemargin import load_run
from largemargin.caffe import read_lmdb, resume_solver, train_solver
from largemargin.caffe._protobuf import message_class
from largemargin.caffe._schema import NetMessage
from largemargin.caffe._sources import _read_entries, sampled_rows, wrapping_rows
from largemargin.caffe._transform import Transform
from largemargin.cli import main
from largemargin.data import load_batches
from largemargin.training import ImageFormat, RunFolder, read_image

DatumMessage = message_class(
    "Datum",
    {"channels": 0, "height": 0, "width": 0, "data": b"", "label": 0}
    | {"float_data": [0.0], "encoded": False},
)
RGB = np.arange(2 * 3 * 4 * 5, dtype=np.uint8).reshape(2, 3, 4, 5)


def write_lmdb(path, *datums):
    with lmdb.open(str(path)) as database, database.begin(write=True) as records:
        for row, datum in enumerate(datums):
            records.put(b"%08d" % row, DatumMessage(**datum).SerializeToString())
    return path


def raw(image, label=0):
    channels, height, width = image.shape
    sizes = {"channels": channels, "height": height, "width": width}
    return {**sizes, "data": image[::-1].tobytes(), "label": label}


def encoded(image, label=0):
    stream = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0)).save(stream, "PNG")
    return {"data": stream.getvalue(), "encoded": True, "label": label}


@pytest.mark.parametrize("datum", [raw, encoded])
def test_lmdb_records_are_read_as_rgb(tmp_path, datum):
    samples = read_lmdb(write_lmdb(tmp_path, datum(RGB[0], 12), datum(RGB[1], 3)))

    assert list(samples.label_names) == ["12", "3"]
    np.testing.assert_array_equal(samples.read([0, 1], ImageFormat(3, 4, 5)), RGB)
    second = pickle.loads(pickle.dumps(samples.select(np.array([False, True]))))
    np.testing.assert_array_equal(second.read([0], ImageFormat(3, 4, 5)), RGB[1:])


@pytest.mark.parametrize(
    ("datums", "message"),
    [
        ([], "got no record"),
        ([raw(RGB[0]), raw(RGB[0, :1])], "images of one shape"),
        ([raw(RGB[0]) | {"data": b"short"}], "got 5 bytes"),
        ([{"float_data": [1.0]}], "float_data is not supported"),
        ([raw(RGB[0]), encoded(RGB[0])], r"got \(3, 4, 5\), encoded"),
    ],
)
def test_a_bad_record_is_named(tmp_path, datums, message):
    with pytest.raises(ValueError, match=message):
        read_lmdb(write_lmdb(tmp_path, *datums))


def test_worker_processes_decode_encoded_records(tmp_path):
    samples = read_lmdb(write_lmdb(tmp_path, encoded(RGB[0]), encoded(RGB[1])))
    rows = [np.array([1]), np.array([0])]

    batches = load_batches(samples, ImageFormat(3, 4, 5), rows, workers=1)

    np.testing.assert_array_equal(torch.cat([pixels for pixels, _ in batches]), RGB[::-1])


@pytest.mark.parametrize("length", [0, 100, 20_000])
def test_a_truncated_lmdb_is_refused(nets, tmp_path, length):
    whole = (nets / "lsoftmax_lmdb" / "test_lmdb" / "data.mdb").read_bytes()
    (tmp_path / "data.mdb").write_bytes(whole[:length])

    with pytest.raises(ValueError, match=r"truncated|damaged"):
        read_lmdb(tmp_path)


def test_a_runs_preprocessing_gives_the_originals_test_batch(nets, tmp_path):
    folder = nets / "lsoftmax_images"
    train_solver(folder / "solver.prototxt", tmp_path, steps=1)
    model = load_run(tmp_path)
    images = [read_image(folder / f"images/test_0{i}.png", model.image_format) for i in range(10)]

    batch = model.preprocess(torch.from_numpy(np.stack(images)))

    np.testing.assert_allclose(
        batch, np.load(folder / "expected.npz")["test_first_data"], atol=1e-4
    )


def test_random_transforms_are_every_crop_and_mirror_of_the_scaled_bgr_image():
    settings = {"crop_size": 3, "mirror": True, "mean_value": [1, 2, 4], "scale": 0.5}
    settings = NetMessage().layer.add(transform_param=settings).transform_param
    whole = (RGB[0, ::-1] - np.reshape([1, 2, 4], (3, 1, 1))) / 2
    crops = [whole[:, y : y + 3, x : x + 3] for y in range(2) for x in range(3)]
    torch.manual_seed(0)

    batch = Transform(settings, ImageFormat(3, 4, 5), random=True)(torch.tensor(RGB[[0] * 200]))

    expected = {tuple(crop[..., ::way].flat) for crop in crops for way in (1, -1)}
    assert {tuple(image.flatten().tolist()) for image in batch} == expected


@pytest.mark.parametrize("batch_size", [3, 17])  # 17 is more than two passes.
def test_batches_run_on_through_passes_that_are_each_shuffled(batch_size):
    def rows(first, seed):
        return np.concatenate(list(islice(wrapping_rows(7, batch_size, first, seed), 7 - first)))

    passes = rows(0, seed=1).reshape(batch_size, 7)

    assert rows(0, seed=None).tolist() == [*range(7)] * batch_size
    assert (np.sort(passes) == np.arange(7)).all()
    assert (passes[0] != passes[1]).any()
    assert rows(4, seed=1).tolist() == passes.flatten()[4 * batch_size :].tolist()


def test_a_sample_has_every_class_of_sorted_and_of_interleaved_data():
    rows = sampled_rows(10_000, most=100)

    assert len(set(rows)) == 100
    assert set(rows // 1000) == set(rows % 10) == set(range(10))
    assert sampled_rows(3, most=100).tolist() == [0, 1, 2]


def first_loss(solver, run, **options):
    train_solver(solver, run, steps=1, overwrite=True, **options)
    return np.genfromtxt(run / "metrics.csv", delimiter=",", names=True)["loss"]


def test_lists_may_have_a_root_folder_spaces_and_windows_habits(example, nets, tmp_path):
    solver = example("lsoftmax_images", {"batch_size": 'root_folder: "my photos/" batch_size'})
    shutil.move(solver.parent / "images", solver.parent / "my photos" / "à part")
    for listing in solver.parent.glob("*.txt"):
        text = listing.read_text().replace(" ", "\t").replace("images/", "à part\\")
        listing.write_text(text + "\n\n", "utf-8-sig", newline="\r\n")

    expected = first_loss(nets / "lsoftmax_images" / "solver.prototxt", tmp_path / "run")
    assert first_loss(solver, tmp_path / "run") == expected


@pytest.mark.parametrize(
    ("above", "line"),
    [
        ("Training set 2017\n", "{} {}"),
        ("path,label\n", '"{}",{}.0,'),
        ("", "{} ; {}"),
        ("", '"{}"  {}'),
    ],
)
def test_a_list_reads_the_same_in_any_dialect(tmp_path, above, line):
    entries = [("my photos/a, 2.png", 3), ("b.png", -1), ("b.png", -1), ("c", 0)]
    text = above + "\n".join(line.format(*entry) for entry in entries)
    (tmp_path / "list.txt").write_text(text, "utf-16")

    assert _read_entries(tmp_path / "list.txt") == entries


def test_a_bad_first_line_is_no_title(tmp_path):
    (tmp_path / "list.txt").write_text("a.png cat\nb.png 1")

    with pytest.raises(ValueError, match="line 1: expected a path and a class number"):
        _read_entries(tmp_path / "list.txt")


def test_copies_of_training_images_are_not_tested_or_evaluated(example, tmp_path, capsys):
    solver = example("lsoftmax_lmdb", {"test_iter: 2": "test_iter: 99"})
    folder, image_format = solver.parent, ImageFormat(1, 28, 28)
    old, new = (
        read_lmdb(folder / name).read(range(3), image_format).numpy()
        for name in ("train_lmdb", "test_lmdb")
    )
    mixed = write_lmdb(tmp_path / "mixed", *map(raw, [*old[:2], *new], range(5)))
    net = folder / "net.prototxt"
    net.write_text(net.read_text().replace("test_lmdb", mixed.as_posix()))

    assert train_solver(solver, tmp_path / "run", steps=1)["test_samples"] == 3
    assert main(["evaluate", str(tmp_path / "run"), str(mixed), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 3

    net.write_text(net.read_text().replace(mixed.as_posix(), "train_lmdb"))
    assert train_solver(solver, tmp_path / "same", steps=1)["test_error"] is None


@pytest.mark.parametrize("name", ["train_17.png", "test_03.png"])
def test_resuming_notices_one_changed_pixel_in_either_part(example, tmp_path, name):
    solver = example("lsoftmax_images")
    train_solver(solver, tmp_path / "run", stop_after=1)
    pixels = np.array(Image.open(solver.parent / "images" / name))
    pixels[0, 0] ^= 1
    Image.fromarray(pixels).save(solver.parent / "images" / name)

    with pytest.raises(ValueError, match=f"samples have changed.*{name}"):
        resume_solver(RunFolder.open(tmp_path / "run"))


def with_training_records(solver, datums):
    shutil.rmtree(solver.parent / "train_lmdb")
    write_lmdb(solver.parent / "train_lmdb", *datums)
    return solver


def test_encoded_colour_records_forced_to_grey_train_as_the_raw_ones_do(example, nets, tmp_path):
    original = nets / "lsoftmax_lmdb"
    samples = read_lmdb(original / "train_lmdb")
    colour = samples.inputs[np.arange(16)].repeat(3, axis=1)
    solver = example("lsoftmax_lmdb", {"mean_value": "force_gray: true mean_value"})
    with_training_records(solver, map(encoded, colour, samples.labels))

    expected = first_loss(original / "solver.prototxt", tmp_path / "run")
    assert first_loss(solver, tmp_path / "run") == expected


GREY = np.random.default_rng(0).integers(256, size=(1, 28, 28), dtype=np.uint8).repeat(3, axis=0)


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        ({"data": b"text", "encoded": True}, "cannot read record b'00000001' of .*train_lmdb"),
        (encoded(GREY) | {"data": encoded(GREY)["data"][:200]}, "cannot read record b'00000001'"),
        (encoded(RGB[0]), "differ in size.*00000001.* is 4 x 5"),
    ],
)
def test_a_bad_encoded_record_is_named_before_training(example, tmp_path, datum, message):
    solver = example("lsoftmax_lmdb", {"mean_value": "force_gray: true mean_value"})

    with pytest.raises(ValueError, match=message):
        train_solver(with_training_records(solver, [encoded(GREY), datum]), tmp_path / "run")

    assert not (tmp_path / "run").exists()


def test_the_working_folder_is_searched_before_the_solvers(nets, tmp_path, monkeypatch):
    write_lmdb(tmp_path / "test_lmdb", *[raw(np.zeros((1, 28, 28), np.uint8))] * 3)
    monkeypatch.chdir(tmp_path)

    summary = train_solver(nets / "lsoftmax_lmdb" / "solver.prototxt", "run", steps=1)

    assert summary["test_samples"] == 3


def test_a_solver_written_for_the_folder_above_runs_from_anywhere(example, nets, tmp_path):
    edits = {'"net.prototxt': '"lsoftmax_lmdb/net.prototxt', '"train_lmdb': '"data/train_lmdb'}
    solver = example("lsoftmax_lmdb", edits)
    shutil.move(solver.parent / "train_lmdb", tmp_path / "data" / "train_lmdb")

    expected = first_loss(nets / "lsoftmax_lmdb" / "solver.prototxt", tmp_path / "run")
    assert first_loss(solver, tmp_path / "run") == expected


def test_rows_with_the_ignored_label_are_not_trained_on_or_scored(example, tmp_path):
    loss = 'type: "SoftmaxWithLoss"'
    solver = example("lsoftmax_images", {loss: loss + " loss_param { ignore_label: -1 }"})
    for phase in ("train", "test"):
        lines = [f"images/{phase}_0{row}.png {row - 1}" for row in range(3)]
        (solver.parent / f"{phase}.txt").write_text("\n".join(lines))

    assert train_solver(solver, tmp_path / "run", steps=2)["test_samples"] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("images/lost.png 1", r"cannot read .*lost\.png"),
        ("images/test_00.png 1", "differ in size.*Set new_height and new_width"),
        ("images/train_00.png cat", "line 45: expected a path and a class number"),
    ],
)
def test_a_bad_line_in_a_list_is_named(example, tmp_path, line, message):
    solver = example("lsoftmax_images")
    with (solver.parent / "train.txt").open("a") as listing:
        listing.write(line)

    with pytest.raises(ValueError, match=message):
        train_solver(solver, tmp_path / "run")


def write_folder(root, classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        for i in range(5):
            image = Image.new("RGB", (30 + i, 32), (10, 20, 30))
            # Images that are alike would count as one sample. The two stripes keep the mean.
            height = 1 + (i + 5 * classes.index(name)) % 16
            for row, colour in ((0, (10, 20, 58)), (16, (10, 20, 2))):
                image.paste(colour, (0, row, 30 + i, row + height))
            image.save(root / name / f"{i}.png")
    return root


def test_other_data_replaces_the_sources_and_a_missing_mean(example, tmp_path, caplog):
    solver, run = example("lsoftmax_images", {"num_output: 10": "num_output: 3"}), tmp_path / "run"
    for file in [*solver.parent.glob("*.txt"), *solver.parent.glob("*.binaryproto")]:
        file.unlink()
    data = write_folder(tmp_path / "data", ["cat", "dog"])

    train_solver(solver, run, data=data, image_size=(32, 30), steps=2, stop_after=1)
    assert caplog.text.count("mean_file is missing") == 1
    summary = resume_solver(RunFolder.open(run), data=data.rename(tmp_path / "moved"))

    model = load_run(run)
    assert (summary["finished"], summary["test_samples"]) == (True, 2)
    assert model.class_names == ["cat", "dog", "unused 2"]
    assert model.preprocess.mean.shape == (3, 32, 30)
    assert model.preprocess.mean.mean((1, 2)).tolist() == [30, 20, 10]


def test_numbered_classes_keep_their_rows(nets, tmp_path):
    data = write_folder(tmp_path / "data", ["3", "7"])

    train_solver(nets / "lsoftmax_lmdb" / "solver.prototxt", tmp_path / "run", data=data, steps=1)

    assert load_run(tmp_path / "run").class_names == list("0123456789")


def test_more_classes_than_outputs_are_refused(nets, tmp_path):
    data = write_folder(tmp_path / "data", "abcdefghijk")

    with pytest.raises(ValueError, match=r"11 classes.*num_output is 10"):
        train_solver(nets / "lsoftmax_lmdb" / "solver.prototxt", tmp_path / "run", data=data)
