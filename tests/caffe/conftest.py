import shutil
from pathlib import Path

import numpy as np
import pytest

from largemargin.caffe import load
from largemargin.caffe._schema import ModelMessage


@pytest.fixture
def nets():
    """Small nets with the original's own results. The images come from Fashion-MNIST."""
    return Path(__file__).parent / "nets"


@pytest.fixture
def write_weights(tmp_path):
    """Write a .caffemodel from a dict of layer names to lists of arrays."""

    def write(weights):
        model = ModelMessage()
        for name, arrays in weights.items():
            layer = model.layer.add(name=name)
            for array in map(np.asarray, arrays):
                layer.blobs.add(shape={"dim": array.shape}, data=[array.astype("<f4").tobytes()])
        (tmp_path / "weights.caffemodel").write_bytes(model.SerializeToString())
        return tmp_path / "weights.caffemodel"

    return write


@pytest.fixture
def build(tmp_path, write_weights):
    """Load the text of some layers, below an Input layer with the tops x and label."""

    def build(text, shape=(1, 2, 5, 5), weights=None, **options):
        (tmp_path / "net.prototxt").write_text(
            'layer { name: "in" type: "Input" top: "x" top: "label" '
            f"input_param {{ shape {{ dim: {list(shape)} }} }} }}\n{text}"
        )
        return load(tmp_path / "net.prototxt", weights and write_weights(weights), **options)

    return build


@pytest.fixture
def example(nets, tmp_path):
    """Copy a net's folder, replace some text in its prototxt files, and return its solver."""

    def copy(name, edits=None):
        folder = shutil.copytree(nets / name, tmp_path / name)
        texts = {path: " ".join(path.read_text().split()) for path in folder.glob("*.prototxt")}
        for old, new in (edits or {}).items():
            assert any(old in text for text in texts.values())
            texts = {path: text.replace(old, new) for path, text in texts.items()}
        for path, text in texts.items():
            path.write_text(text)
        return folder / "solver.prototxt"

    return copy
