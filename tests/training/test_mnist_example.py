import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

SCRIPT = str(Path(__file__).parents[2] / "examples" / "mnist_features.py")


def test_script_draws_four_panels(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (100, 28, 28), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(100) % 10)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [SCRIPT, "data.npz", "--steps", "5"])

    runpy.run_path(SCRIPT, run_name="__main__")

    with Image.open("mnist_features.png") as picture:
        saturation = np.asarray(picture.convert("HSV"))[..., 1]
    assert all(panel.any() for panel in np.array_split(saturation, 4, axis=1))


def test_spread_is_the_angle_to_the_middle_of_each_class():
    angles = torch.tensor([0.0, 20.0, 170.0, -170.0]).deg2rad()
    features = torch.stack([angles.cos(), angles.sin()], 1) * torch.tensor([[1], [9], [2], [5]])

    spread = runpy.run_path(SCRIPT)["median_angle_to_class_centre"]

    assert spread(features, torch.tensor([3, 3, 7, 7])) == pytest.approx(10, abs=1e-3)
