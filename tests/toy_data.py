"""Tiny data sets, written as users store them."""

import numpy as np
from PIL import Image

CLASSES = ("left", "right", "top")
# Enough for the toy data, and the same on every CPU.
QUICK = {"steps": 30, "batch_size": 8, "embedding_size": 8, "precision": "float32"}
QUICK_OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]


def toy_image(name, seed, size=8):
    """Noise with a bright band on the side that ``name`` gives."""
    pixels = np.random.default_rng(seed).integers(0, 80, (size, size), dtype=np.uint8)
    band = size // 3 + 1
    sides = {"left": np.s_[:, :band], "right": np.s_[:, -band:], "top": np.s_[:band]}
    pixels[sides.get(name, np.s_[-band:])] += 170
    return pixels


def write_images(root, classes=CLASSES, count=10, seed=0):
    for index, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(1, count + 1):
            pixels = toy_image(name, [seed, index, number])
            Image.fromarray(pixels).save(root / name / f"{name}_{number:04d}.png")
    return root


def write_features(file, classes=4, count=20, width=6):
    labels = np.repeat(np.arange(classes), count)
    rng = np.random.default_rng(0)
    features = 3 * rng.normal(size=(classes, width))[labels] + rng.normal(size=(len(labels), width))
    np.savez(file, features=features, labels=labels)
    return file
