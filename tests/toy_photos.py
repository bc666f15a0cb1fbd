"""Colour pictures whose class is their hue, and a tiny timm model in a folder."""

import colorsys
import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

HUES = {"red": 0, "yellow": 1 / 6, "green": 1 / 3, "cyan": 1 / 2, "blue": 2 / 3, "pink": 5 / 6}
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


def photo(hue, seed, size=(90, 72)):
    """Smooth blotches around a colour."""
    blotches = np.random.default_rng(seed).normal(0, 30, (6, 6, 3))
    pixels = blotches + 255 * np.array(colorsys.hsv_to_rgb(hue, 0.7, 0.8))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size)


def write_photos(root, classes=("red", "green", "blue"), count=10, seed=0, size=(90, 72)):
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(count):
            picture = photo(HUES[name], [seed, list(HUES).index(name), number], size)
            picture.save(root / name / f"{name}{number}.png")
    return root


def write_backbone(folder, seed=0):
    """As on the Hub. Its weights are for 48 pixels a side, and its own size is 32."""
    import timm

    options = {"depth": 1, "embed_dim": 32, "img_size": 48}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = timm.create_model("test_vit", num_classes=7, **options)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    preprocessing = {"input_size": [3, 32, 32], "mean": MEAN, "std": STD, "crop_pct": 0.8}
    config = {
        "architecture": "test_vit",
        "num_classes": 7,
        "model_args": options,
        "pretrained_cfg": {**preprocessing, "interpolation": "bicubic", "classifier": "head"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
