"""A run folder of format version 2 must open in every later release. Never regenerate it.

largemargin train data --out run_v2 --backbone small --image-size 4 --embedding-size 4 \\
    --margin softmax --steps 4 --precision float32 --stop-after 2
The data is `write_frames`. Its path is shortened, and weights and picture are deleted.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from largemargin import load_run
from largemargin.training import RunFolder, load_samples, resume

RUN = Path(__file__).parents[1] / "fixtures" / "run_v2"


def write_frames(root, suffix="tif"):
    """Twenty frames of a 12-bit camera."""
    for number in range(20):
        folder = root / ("dim" if number < 10 else "bright")
        folder.mkdir(parents=True, exist_ok=True)
        values = np.arange(16, dtype=np.uint16).reshape(4, 4) * 16 + 200 * number
        Image.fromarray(values).save(folder / f"{number}.{suffix}")
    return root


@pytest.mark.usefixtures("no_picture")
def test_the_run_knows_its_samples_in_other_files_and_continues(tmp_path):
    run, data = shutil.copytree(RUN, tmp_path / "run"), write_frames(tmp_path / "data", "png")
    model, folder = load_run(run), RunFolder.open(run)
    samples, _ = load_samples(data, trained_on=folder.data)

    logits = model(samples.read(range(len(samples)), model.image_format))

    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(samples.labels))
    saved = json.loads((RUN / "summary.json").read_text())
    assert loss.item() == pytest.approx(saved["test_loss"], rel=1e-3)
    assert (len(samples), model.image_format.levels) == (4, (0, 4095))
    assert resume(folder, data)["finished"]
