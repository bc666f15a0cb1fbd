import copy
import pickle
import sys

import numpy as np
import pytest
import torch

from largemargin import InverseDecay, LSoftmax, MarginHead, SphereFace
from largemargin.caffe import load, train_solver
from largemargin.caffe._schema import ModelMessage


def agree(actual, expected):
    np.testing.assert_allclose(actual.detach(), expected, rtol=0, atol=1e-4)


def load_final(folder, prototxt="net.prototxt", **options):
    return load(folder / prototxt, folder / "final32.caffemodel", **options)


@pytest.mark.parametrize("name", ["lsoftmax_lmdb", "lsoftmax_images", "asoftmax_residual"])
def test_features_and_logits_are_the_originals(nets, name):
    expected = np.load(nets / name / "expected.npz")
    batch = torch.from_numpy(expected["test_first_data"])
    compared = np.ones((len(batch), 10), dtype=bool)
    if name == "asoftmax_residual":  # The original keeps its margin in TEST.
        compared[np.arange(len(batch)), expected["test_labels"][0].astype(int)] = False

    net = load_final(nets / name)

    assert not net.training
    agree(net.backbone(batch), expected["test_features"][0])
    agree(net(batch)[compared], expected["test_logits"][0][compared])


def test_deploy_output_is_the_originals_also_when_exported(nets):
    expected = np.load(nets / "asoftmax_residual" / "expected.npz")
    batch = torch.from_numpy(expected["deploy_input"])

    net = load_final(nets / "asoftmax_residual", "deploy.prototxt")

    assert net.head is None
    agree(net(batch), expected["deploy_output"])
    agree(torch.export.export(net, (batch,)).module()(batch), expected["deploy_output"])


def test_train_phase_has_the_margin_and_its_schedule(nets):
    expected = np.load(nets / "asoftmax_residual" / "expected.npz")
    labels = torch.from_numpy(expected["test_labels"][0]).long()

    net = load_final(nets / "asoftmax_residual", phase="TRAIN")

    assert net.training
    assert net.head.margin == SphereFace(4, InverseDecay(100, float(np.float32(1.2)), 1, 4))
    # A fresh TEST net of the original is at its first step too, so the label's logit agrees.
    features = net.backbone(torch.from_numpy(expected["test_first_data"]))
    agree(net.head.logits(features, labels), expected["test_logits"][0])


def test_a_loaded_net_can_be_copied_and_fine_tuned(nets):
    net = pickle.loads(pickle.dumps(load_final(nets / "lsoftmax_lmdb"))).train()
    assert isinstance(net.head, MarginHead)
    net.head.margin = LSoftmax(3)

    net(torch.randn(4, 1, 28, 28), torch.arange(4)).backward()

    assert all(parameter.grad is not None for parameter in net.parameters())


def test_a_net_without_weights_or_sizes_is_filled_at_its_first_batch(nets):
    torch.manual_seed(0)
    net = copy.deepcopy(load(nets / "lsoftmax_lmdb" / "net.prototxt"))

    assert net(torch.randn(2, 1, 28, 28)).shape == (2, 10)

    # The fillers are msra and constant; PyTorch's own would give 0.051 and a non-zero bias.
    assert net.backbone.fc.weight.std().item() == pytest.approx((2 / 128) ** 0.5, rel=0.05)
    assert not net.backbone.c1.bias.any()


def test_input_shape_sizes_every_layer_at_once(nets):
    net = load(nets / "lsoftmax_lmdb" / "net.prototxt", input_shape=(3, 17, 9))

    assert net.backbone.c1.weight.shape == (4, 3, 3, 3)
    assert net.backbone.fc.weight.shape == (24, 8 * 3 * 2)


def test_old_and_double_precision_files_load(nets, tmp_path):
    folder = nets / "lsoftmax_lmdb"
    old = ModelMessage()
    for layer in ModelMessage.FromString((folder / "final32.caffemodel").read_bytes()).layer:
        blobs = old.layers.add(name=layer.name).blobs
        for blob in layer.blobs:
            num, channels, height, width = [1, 1, 1, *blob.shape.dim][-4:]
            values = np.frombuffer(blob.data[0], "<f4").astype("<f8").tobytes()
            blobs.add(num=num, channels=channels, height=height, width=width, double_data=[values])
    (tmp_path / "old.caffemodel").write_bytes(old.SerializeToString())

    net = load(folder / "net.prototxt", tmp_path / "old.caffemodel")

    torch.testing.assert_close(net.state_dict(), load_final(folder).state_dict(), rtol=0, atol=0)


def test_every_truncation_that_loses_a_weight_is_refused(nets, tmp_path):
    folder = nets / "lsoftmax_lmdb"
    whole = (folder / "final32.caffemodel").read_bytes()
    # Protobuf cannot see a cut between two layers. Their ends are where a prefix parses.
    ends = []
    for length in range(len(whole) - 1000):
        try:
            ModelMessage.FromString(whole[:length])
        except Exception:
            continue
        ends.append(length)
    assert len(ends) > 10

    for length in [*ends, 5, 9001, len(whole) - 1]:
        (tmp_path / "cut.caffemodel").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut\.caffemodel.*(truncated|cut short)"):
            load(folder / "net.prototxt", tmp_path / "cut.caffemodel")


def test_a_weight_of_the_wrong_shape_is_named(nets, tmp_path):
    folder = nets / "lsoftmax_lmdb"
    text = (folder / "net.prototxt").read_text()
    (tmp_path / "net.prototxt").write_text(text.replace("num_output: 10", "num_output: 7"))

    with pytest.raises(ValueError, match=r"'logits'.*\(7, 24\).*\(10, 24\).*rename"):
        load(tmp_path / "net.prototxt", folder / "final32.caffemodel")


def test_a_renamed_layer_starts_afresh_only_on_request(nets, tmp_path):
    folder = nets / "lsoftmax_lmdb"
    text = (folder / "net.prototxt").read_text().replace('name: "logits"', 'name: "new"')
    (tmp_path / "net.prototxt").write_text(text.replace("num_output: 10", "num_output: 7"))
    files = (tmp_path / "net.prototxt", folder / "final32.caffemodel")

    with pytest.raises(ValueError, match=r"no weights for the layers \['new'\]"):
        load(*files)
    net = load(*files, strict=False)

    assert net.head.weight.shape == (7, 24)
    torch.testing.assert_close(net.backbone.state_dict(), load_final(folder).backbone.state_dict())


def test_swapped_files_are_explained(nets, tmp_path):
    folder = nets / "lsoftmax_lmdb"

    with pytest.raises(ValueError, match=r"expected a \.prototxt"):
        load(folder / "final32.caffemodel")
    with pytest.raises(ValueError, match=r"is not a binary \.caffemodel"):
        load(folder / "net.prototxt", folder / "net.prototxt")
    with pytest.raises(ValueError, match="expected a net, got a solver"):
        load(folder / "solver.prototxt")
    with pytest.raises(ValueError, match="expected a solver, got a net"):
        train_solver(folder / "net.prototxt", tmp_path)


def test_a_prototxt_saved_on_windows_loads(nets, tmp_path):
    text = (nets / "asoftmax_residual" / "deploy.prototxt").read_text()
    (tmp_path / "net.prototxt").write_text("# Zoë\n" + text, "utf-8-sig", newline="\r\n")

    assert load(tmp_path / "net.prototxt")(torch.zeros(1, 3, 28, 24)).shape == (1, 16)


@pytest.mark.parametrize("missing", ["lmdb", "google.protobuf"])
def test_a_missing_extra_is_named(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "largemargin.caffe")

    with pytest.raises(ImportError, match=r'pip install "\.\[caffe\]"'):
        import largemargin.caffe  # noqa: F401
