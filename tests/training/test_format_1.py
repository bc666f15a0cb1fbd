"""A run folder that release 0.1.0 wrote must open in every later one. Never regenerate it.

largemargin train digits --out run_v1 --image-size 6 --embedding-size 8 --steps 60 \\
    --anneal inverse:100,0.1,1 --precision float32 --stop-after 40

largemargin train data --out run_v1_folders --image-size 4 --embedding-size 4 --steps 4 \\
    --precision float32 --stop-after 2
The data is `write_split_folders`. Its path is shortened, and weights and picture are deleted.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from largemargin import InverseDecay, LSoftmax, load_run
from largemargin.data import reload_splits
from largemargin.models import small_cnn
from largemargin.training import ImageFormat, RunFolder, load_samples, resume

RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"
SUMMARY = json.loads((RUN / "summary.json").read_text())


def test_model_scores_its_held_out_digits_as_it_did_when_saved():
    model = load_run(RUN)
    samples, _ = load_samples("digits", trained_on=RunFolder.open(RUN).data)

    logits = model(samples.read(range(len(samples)), model.image_format))

    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(samples.labels))
    assert loss.item() == pytest.approx(SUMMARY["test_loss"], rel=1e-3)
    assert model.head.margin == LSoftmax(4, InverseDecay(100, 0.1, 1))


@pytest.mark.usefixtures("no_picture")
def test_training_continues_where_it_paused(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")

    summary = resume(RunFolder.open(run))

    with (run / "metrics.csv").open() as file:
        lambdas = [float(row["lambda"]) for row in csv.DictReader(file)]
    assert lambdas == pytest.approx([100 / (1 + 0.1 * step) for step in range(1, 61)], rel=1e-5)
    assert summary["test_loss"] < SUMMARY["test_loss"]


def write_split_folders(root):
    """Release 0.1.0 took these two parts for groups of classes."""
    for shade in range(20):
        folder = root / ("seg_train" if shade < 14 else "seg_test") / ("cat", "dog")[shade % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 12 * shade).save(folder / f"{shade}.bmp")
    return root


@pytest.mark.usefixtures("no_picture")
def test_a_run_keeps_the_classes_and_parts_that_it_began_with(tmp_path):
    run = shutil.copytree(RUN.with_name("run_v1_folders"), tmp_path / "run")
    data, before = (
        write_split_folders(tmp_path / "data"),
        json.loads((run / "summary.json").read_text()),
    )
    model, folder = load_run(run), RunFolder.open(run)
    samples, _ = load_samples(data, trained_on=folder.data)

    logits = model(samples.read(range(len(samples)), model.image_format))

    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(samples.labels))
    assert loss.item() == pytest.approx(before["test_loss"], rel=1e-3)
    assert model.image_format.plain
    summary = resume(folder, data)
    assert (summary["finished"], summary["classes"], summary["test_samples"]) == (True, 4, 4)


# Release 0.1.0 recorded these classes and fingerprints.
@pytest.mark.parametrize(
    ("line", "labels", "fingerprint"),
    [
        ("{}.bmp {}", ["cat 5", "dog 7"], "4d61aab7adc5bba48692f03a0c098d25"),
        ("{}.bmp {}", ['"a b"', '"c d"'], "d0b8a2241bf2ed8ff248db38d8724d13"),
        ("{}.bmp;{}", ["1,0", "2,0"], "4010ac7f30b9b43eb2e5cb4729116e6d"),
        ("{}.bmp,{}", ["NA", "None"], "93365f82bc24861ee178397f1f7f4496"),
        ("{}.bmp,test,{}", ["00", "01"], "0d924db668ee042f67473d988c29aa2c"),
    ],
)
def test_a_list_that_is_now_read_otherwise_keeps_its_labels(tmp_path, line, labels, fingerprint):
    for shade in range(20):
        Image.new("L", (4, 4), 12 * shade).save(tmp_path / f"{shade}.bmp")
    file = tmp_path / "list.txt"
    file.write_text("\n".join(line.format(shade, labels[shade % 2]) for shade in range(20)))
    record = RunFolder.open(RUN.with_name("run_v1_folders")).data | {"fingerprint": fingerprint}

    splits = reload_splits(record, file)

    assert (splits.train.class_names, len(splits.train), len(splits.test)) == (labels, 16, 4)
    with pytest.raises(ValueError, match="not the data"):
        reload_splits(record | {"fingerprint": fingerprint[::-1]}, file)


def test_small_backbone_keeps_its_layout_for_larger_images():
    net = small_cnn(ImageFormat(3, 64, 48), embedding_size=8)

    convolutions = {
        name: (layer.out_channels, layer.stride[0])
        for name, layer in net.named_children()
        if isinstance(layer, torch.nn.Conv2d)
    }
    assert convolutions == {
        "0": (32, 2),
        "3": (64, 2),
        "6": (64, 1),
        "10": (128, 1),
        "14": (256, 1),
    }
