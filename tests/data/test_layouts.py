"""However one data set is laid out, it gives the same samples, labels and parts."""

import csv
import io
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from largemargin.data import ImageFormat, load_samples, load_splits

FORMAT = ImageFormat(1, 2, 2)
CLASSES = ["cat", "tabby cat", "café", "a,b", "x;y", "7", "12", "猫", "train", "None"]
PART_NAMES = [
    ("train", "test"),
    ("Training", "Validation"),
    ("seg_train", "seg_test"),
    ("train2017", "val2017"),
    ("trainset", "dev"),
]
FOLDERS = [
    "{part}/{label}",
    "{part}/{part}/{label}",
    "archive/pets/{part}/{label}",
    "{part}/images/{label}",
    "{part}/{label}/images",
]


@st.composite
def data_sets(draw):
    """Rows of ``(shade, label, part)``. Each image is one shade of its own."""
    classes = draw(st.lists(st.sampled_from(CLASSES), min_size=2, max_size=3, unique=True))
    rows = [
        (label, part)
        for label, part in product(classes, (0, 1))
        for _ in range(draw(st.integers(1, 2)) + 1 - part)
    ]
    return [(10 * i, *row) for i, row in enumerate(draw(st.permutations(rows)))]


def save(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (2, 2), shade).save(path)


def understood(data, **options):
    splits = load_splits(data, **options)
    return sorted(
        (int(pixels[0, 0, 0]), label, part)
        for part, samples in enumerate((splits.train, splits.test))
        for pixels, label in zip(
            samples.read(range(len(samples)), FORMAT), samples.label_names, strict=True
        )
    )


@given(
    data_sets(),
    st.sampled_from(PART_NAMES),
    st.sampled_from(FOLDERS),
    st.sampled_from(["png", "BMP", "tif"]),
)
def test_folders_agree(tmp_path_factory, rows, parts, layout, suffix):
    root = tmp_path_factory.mktemp("folders")
    for shade, label, part in rows:
        save(root / layout.format(part=parts[part], label=label) / f"{shade}.{suffix}", shade)

    assert understood(root) == sorted(rows)


@given(
    rows=data_sets(),
    parts=st.sampled_from(PART_NAMES),
    order=st.permutations(range(3)),
    header=st.sampled_from([None, ("path", "label", "split"), ("File Name", "Class", "Set")]),
    separator=st.sampled_from("\t,;| "),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    spelling=st.sampled_from([str, str.upper, "./{}".format, lambda p: p.replace("/", "\\")]),
    title=st.sampled_from(["", "My pets\n\n", "# exported today\n"]),
    indexed=st.booleans(),
)
def test_lists_agree(
    tmp_path_factory, rows, parts, order, header, separator, quoting, ending, encoding, spelling,
    title, indexed,
):  # fmt: skip
    root, text = tmp_path_factory.mktemp("lists"), io.StringIO(newline="")
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending)
    if header:
        writer.writerow(["index"] * indexed + [header[i] for i in order])
    for number, (shade, label, part) in enumerate(rows):
        name = f"{label}/my photo {shade}.png"
        save(root / name, shade)
        cells = (spelling(name), label, parts[part])
        writer.writerow([number] * indexed + [cells[i] for i in order])
    (root / "pets.csv").write_bytes((title + text.getvalue()).encode(encoding))

    assert understood(root / "pets.csv") == sorted(rows)


@given(data_sets(), st.sampled_from(PART_NAMES[:2] + PART_NAMES[3:]), st.integers(0, 4))
def test_arrays_agree(tmp_path_factory, rows, parts, layout):
    root = tmp_path_factory.mktemp("arrays")
    shades, labels, tested = map(np.array, zip(*rows, strict=True))
    images = np.tile(shades.astype(np.uint8)[:, None, None], (2, 2))
    each = [(name, images[tested == i], labels[tested == i]) for i, name in enumerate(parts)]
    if layout == 0:
        np.savez(root / "a.npz", images=images, labels=labels, split=np.array(parts)[tested])
    elif layout == 1:
        np.savez(root / "a.npz", x=images, y=labels, is_test=tested == 1)
    elif layout == 2:
        for name, x, y in each:
            np.savez(root / f"{name}.npz", images=x, labels=y)
    else:
        keys = ("X_{}", "y_{}") if layout == 3 else ("{}_images", "{}_labels")
        arrays = {k.format(n): a for n, *pair in each for k, a in zip(keys, pair, strict=True)}
        np.savez(root / "a.npz", **arrays)

    assert understood(root if layout == 2 else root / "a.npz") == sorted(rows)


@given(data_sets())
def test_a_list_in_any_order_holds_out_what_its_folder_does(tmp_path_factory, rows):
    root = tmp_path_factory.mktemp("whole")
    for shade, label, _ in rows:
        save(root / label / f"{shade}.png", shade)
    lines = (f"{label}/{shade}.png\t{label}\n" for shade, label, _ in rows)
    (root / "all.tsv").write_text("".join(lines), encoding="utf-8")

    assert understood(root / "all.tsv", test_fraction=0.3) == understood(root, test_fraction=0.3)


def tree(root, folders):
    shades = iter(range(256))
    for folder in folders.split():
        name, _, count = folder.partition("*")
        for number in range(int(count or 3)):
            save(root / name / f"{number}.png", next(shades))
    return root


@pytest.mark.parametrize(
    ("folders", "classes", "sizes"),
    [
        ("cat/train cat/test*1 dog/train dog/test*1", "cat dog", (6, 2)),
        ("cat/train cat/test*1 dog/train", "cat dog", (6, 1)),
        ("cat_train cat_test*1 dog_train dog_test*1", "cat dog", (6, 2)),
        ("a/train/cat a/train/dog b/test/cat*1", "cat dog", (6, 1)),
        ("train/cat train/dog val/cat test/dog*1", "cat dog", (6, 1)),
        ("train/cat train/dog val/cat*2 test", "cat dog", (6, 2)),
        ("train/cat train/dog train_masks/cat test/dog*1 pred", "cat dog", (6, 1)),
        ("train1/cat train2/dog test/dog*1", "cat dog", (6, 1)),
        ("train/G/a train/L/a test/G/a*1", "G/a L/a", (6, 1)),
        ("train/007 train/my_dog test/7*1 test/My-Dog*1", "007 my_dog", (6, 2)),
        ("bullet_train*5 test_tube*5", "bullet_train test_tube", (8, 2)),
        ("is_A*5 is_a*5", "is_A is_a", (8, 2)),
        ("bus*5 car*5 test*5 train*5", "bus car test train", (16, 4)),
        ("rail/train*5 road/bus*5", "rail/train road/bus", (8, 2)),
        ("pets/pets/cat*5 pets/pets/dog*5", "cat dog", (8, 2)),
        ("pets*1 pets/cat*5 pets/dog*5 wild/fox*5", "pets/cat pets/dog wild/fox", (12, 3)),
        ("ann*1 ann/day*2 ann/night*2 bob*5", "ann bob", (8, 2)),
    ],
)
def test_what_folders_mean(tmp_path, folders, classes, sizes):
    splits = load_splits(tree(tmp_path, folders))

    assert splits.train.class_names == classes.split()
    assert (len(splits.train), len(splits.test)) == sizes


def test_tables_beside_unlabelled_parts_label_them_but_submissions_do_not(tmp_path):
    tree(tmp_path, "train val*2 test")
    (tmp_path / "train.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n")
    (tmp_path / "val" / "val_annotations.txt").write_text("0.png\tb\t0\t9\n1.png\ta\t3\t8\n")
    (tmp_path / "sample_submission.csv").write_text("file,label\n0.png,a\n1.png,a\n2.png,a\n")

    splits = load_splits(tmp_path)

    assert list(splits.train.label_names) == ["a", "b", "a"]
    assert [*splits.test.names, *splits.test.label_names] == ["val/0.png", "val/1.png", "b", "a"]


def test_a_lists_paths_divide_it_unless_something_else_does(tmp_path):
    tree(tmp_path, "train/a train/b test/a*2 test/b*2")
    names = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png"))
    for file in ("all.csv", "my_train.csv"):
        (tmp_path / file).write_text("".join(f"{name},{name.split('/')[1]}\n" for name in names))

    assert list(load_splits(tmp_path / "all.csv").test.names) == names[:4]
    assert len(load_splits(tmp_path / "all.csv", test_fraction=0.2).train) == 8
    assert len(load_splits(tmp_path / "my_train.csv").train) == 8


def test_all_samples_of_a_divided_array_keep_their_rows(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=[0, 1, 0], split=["test", "train", "train"])

    samples, _ = load_samples(tmp_path / "a.npz", "all")

    np.testing.assert_array_equal(samples.inputs, np.eye(3))
    assert list(load_samples(tmp_path / "a.npz", "train")[0].names) == [1, 2]


def test_what_was_understood_and_skipped_is_logged(tmp_path, caplog):
    tree(tmp_path, "train/cat train/dog*2 test/cat*1 val/dog*1")
    (tmp_path / "train" / "fox").mkdir()
    (tmp_path / "train" / "cat" / "a.heic").touch()

    with caplog.at_level("INFO"):
        load_splits(tmp_path)

    assert caplog.messages == [
        "Skipping files that are not of a known image type: train/cat/a.heic.",
        "Skipping folders without images: train/fox.",
        "Not using the validation part (1 samples): val/dog/0.png.",
        "5 training and 1 test samples (its test part) of 1 x 2 x 2, "
        "in 2 classes of 2 to 3: cat, dog.",
    ]


@pytest.mark.parametrize("sides", [("gallery", "queries"), ("Enrol_set", "probe_images")])
@pytest.mark.parametrize("layout", ["{side}/{label}", "{label}/{side}", "images/{side}/{label}"])
def test_a_gallery_and_its_queries_share_their_classes(tmp_path, sides, layout):
    for shade, (side, label) in enumerate(product(sides, ["ann", "bo"])):
        save(tmp_path / layout.format(side=side, label=label) / f"{shade}.png", shade)

    samples, _ = load_samples(tmp_path)

    assert sorted(samples.label_names) == ["ann", "ann", "bo", "bo"]


@pytest.mark.parametrize("classes", [["gallery", "reference"], ["gallery/in", "museum/in"]])
def test_a_class_may_be_called_gallery(tmp_path, classes):
    for shade, label in enumerate(classes):
        save(tmp_path / label / "0.png", shade)

    assert load_samples(tmp_path)[0].class_names == classes
