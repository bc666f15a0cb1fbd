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
