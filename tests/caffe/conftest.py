import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from largemargin.caffe import load, read_lmdb
from largemargin.caffe._schema import ModelMessage
from largemargin.data import ImageFormat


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
def small_solver(nets, tmp_path):
    """Write a solver of three steps for some layers. Return it, and its one test batch."""

    def write(layers, settings="base_lr: 0.001"):
        def net(name):
            source = (nets / "lsoftmax_lmdb" / name).as_posix()
            data = f'data_param {{ source: "{source}" backend: LMDB batch_size: 40 }}'
            return (
                f'{{ layer {{ name: "in" type: "Data" top: "x" top: "label" {data} }} {layers} }}'
            )

        (tmp_path / "solver.prototxt").write_text(
            f"train_net_param {net('train_lmdb')} test_net_param {net('test_lmdb')} "
            f'max_iter: 3 test_iter: 1 lr_policy: "fixed" {settings}'
        )
        samples = read_lmdb(nets / "lsoftmax_lmdb" / "test_lmdb")
        pixels = torch.as_tensor(samples.read(range(40), ImageFormat(1, 28, 28))).float()
        labels = torch.tensor([int(name) for name in samples.label_names])
        return tmp_path / "solver.prototxt", pixels, labels

    return write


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
