import json
import math
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from prototxt import layer, loss
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from largemargin import load_run
from largemargin.caffe import _train, load, read_lmdb, resume_solver, train_solver
from largemargin.caffe._schema import SolverMessage
from largemargin.caffe._sgd import learning_rate
from largemargin.cli import main
from largemargin.training import RunFolder


def metrics(run):
    return np.genfromtxt(run / "metrics.csv", delimiter=",", names=True)


def command(*arguments):
    return main([str(argument) for argument in arguments])


def follow_the_original(folder, run, precision, steps, tolerance):
    start = ("--weights", folder / "init.caffemodel", "--precision", precision, "--steps", steps)

    assert command("train", folder / "solver.prototxt", *start, "--out", run) == 0

    for column in ("loss", "lambda", "lr"):
        expected = np.load(folder / "expected.npz")[f"{column}_{precision}"][:steps]
        np.testing.assert_allclose(metrics(run)[column], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["lsoftmax_lmdb", "lsoftmax_images"])
def test_float32_steps_reproduce_the_original(nets, tmp_path, name):
    # Later, a pooling window's two largest values are 2e-7 apart. In float32, the processor's
    # rounding picks the one that gets the gradient, so only float64 can be held to all 30 steps.
    follow_the_original(nets / name, tmp_path, "float32", steps=10, tolerance=1e-4)


@pytest.mark.parametrize("name", ["lsoftmax_lmdb", "lsoftmax_images"])
def test_thirty_float64_steps_reproduce_the_original(nets, tmp_path, name):
    folder = nets / name

    follow_the_original(folder, tmp_path, "float64", steps=30, tolerance=1e-5)

    model, original = (
        load_run(tmp_path),
        load(folder / "net.prototxt", folder / "final32.caffemodel"),
    )
    for part in ("backbone", "head"):
        trained, wanted = (dict(getattr(net, part).named_parameters()) for net in (model, original))
        torch.testing.assert_close(trained, wanted, rtol=0, atol=1e-4)


def test_a_run_needs_none_of_its_files_to_evaluate_and_embed(example, tmp_path, capsys):
    solver, run = example("lsoftmax_lmdb"), tmp_path / "run"
    summary = train_solver(solver, run)
    data = shutil.move(solver.parent / "test_lmdb", tmp_path)
    shutil.rmtree(solver.parent)

    assert command("evaluate", run, data, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert command("embed", run, data, "--out", tmp_path / "embeddings.npz") == 0

    assert report["accuracy"] == pytest.approx(1 - summary["test_error"])
    assert np.load(tmp_path / "embeddings.npz")["embeddings"].shape == (40, 24)
    model, pixels = load_run(run), read_lmdb(data).read(range(4), RunFolder.open(run).image_format)
    torch.testing.assert_close(
        torch.export.export(model, (pixels,)).module()(pixels), model(pixels)
    )


def test_resuming_elsewhere_gives_the_unbroken_result(example, tmp_path, monkeypatch):
    edits = {
        "batch_size: 12": "batch_size: 12 shuffle: true",
        "crop_size: 28": "crop_size: 26 mirror: true",
        "max_iter: 30": "max_iter: 8 iter_size: 2",
    }
    solver = example("lsoftmax_images", edits)
    train_solver(solver, tmp_path / "whole")
    monkeypatch.chdir(solver.parent)
    assert command("train", "solver.prototxt", "--out", "../broken", "--stop-after", 3) == 0
    monkeypatch.chdir(tmp_path)

    assert command("train", "--out", "broken", "--resume") == 0

    whole, broken = (load_file(f"{run}/weights.safetensors") for run in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert metrics(tmp_path / "broken").tobytes() == metrics(tmp_path / "whole").tobytes()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_autocast_stays_near_the_originals_loss(nets, tmp_path, precision):
    folder = nets / "lsoftmax_lmdb"
    start = {"weights": folder / "init.caffemodel", "precision": precision}

    train_solver(folder / "solver.prototxt", tmp_path, steps=1, **start)

    error = abs(metrics(tmp_path)["loss"] - np.load(folder / "expected.npz")["loss_float32"][0])
    assert 1e-5 < error < 0.05


def test_resuming_may_repeat_the_options_but_not_change_them(nets, tmp_path, capsys):
    folder = nets / "lsoftmax_lmdb"
    first = ("train", folder / "solver.prototxt", "--out", tmp_path, "--seed", 5, "--steps", 2)
    first += ("--weights", folder / "init.caffemodel")
    assert command(*first, "--stop-after", 1) == 0

    assert command(*first, "--resume", "--steps", 9) == 1
    assert "started with steps 2, not 9" in capsys.readouterr().err
    assert command(*first, "--resume", "--data", "digits") == 1
    assert "without --data" in capsys.readouterr().err
    assert command(*first, "--resume") == 0
    assert metrics(tmp_path)["step"].tolist() == [1, 2]


def test_resuming_on_changed_data_is_refused(example, tmp_path):
    solver = example("lsoftmax_images")
    train_solver(solver, tmp_path / "run", stop_after=1)
    with (solver.parent / "train.txt").open("a") as listing:
        listing.write("images/train_00.png 8\n")

    with pytest.raises(ValueError, match=r"train\.txt is not the data"):
        resume_solver(RunFolder.open(tmp_path / "run"))


@pytest.mark.parametrize(
    ("settings", "step", "share"),
    [
        ({"lr_policy": "fixed"}, 7, 1),
        ({"lr_policy": "step", "gamma": 0.5, "stepsize": 3}, 5, 0.5),
        ({"lr_policy": "step", "gamma": 0.5, "stepsize": 3}, 6, 0.25),
        ({"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [2, 5, 9]}, 5, 0.25),
        ({"lr_policy": "exp", "gamma": 0.5}, 3, 0.125),
        ({"lr_policy": "inv", "gamma": 0.25, "power": 2}, 12, 1 / 16),
        ({"lr_policy": "poly", "power": 0.5, "max_iter": 100}, 75, 0.5),
        ({"lr_policy": "sigmoid", "gamma": -1, "stepsize": 4}, 5, 1 / (1 + math.e)),
        ({"lr_policy": "sigmoid", "gamma": -1, "stepsize": 4}, 9000, 0),
    ],
)
def test_learning_rate_policies(settings, step, share):
    assert learning_rate(SolverMessage(base_lr=2, **settings), step) == pytest.approx(2 * share)


LINEAR = """
net_param {
  layer { name: "in" type: "Data" top: "x" top: "y" transform_param { scale: 0.00390625 }
          data_param { source: "%s" batch_size: 5 backend: LMDB } }
  layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc"
          param { lr_mult: %s } param { lr_mult: 2 decay_mult: 0 }
          inner_product_param { num_output: 10 } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "y" loss_weight: 0.5 }
}
max_iter: 3 iter_size: 2 base_lr: 0.25 lr_policy: "exp" gamma: 0.5
momentum: 0.5 weight_decay: 0.125 clip_gradients: 3 regularization_type: "%s"
"""


@pytest.mark.parametrize(("lr_mult", "penalty"), [(1, "L2"), (0.5, "L1"), (0, "L2")])
def test_update_rule_on_a_plain_softmax_net(nets, tmp_path, write_weights, lr_mult, penalty):
    source = nets / "lsoftmax_lmdb" / "train_lmdb"
    (tmp_path / "solver.prototxt").write_text(LINEAR % (source.as_posix(), lr_mult, penalty))
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(10, 784)) / 30, random.normal(size=10)
    start = write_weights({"fc": [weight, bias]})

    train_solver(tmp_path / "solver.prototxt", tmp_path / "run", weights=start)

    samples = read_lmdb(source)
    weight_update = bias_update = 0
    for step, rows in enumerate(np.arange(30).reshape(3, 10)):
        x = samples.inputs[rows].reshape(10, -1) / 256
        odds = np.exp(x @ weight.T + bias)
        # Caffe sums the gradients of the two batches, clips that, and only then halves it.
        slopes = 0.5 * (odds / odds.sum(1, keepdims=True) - np.eye(10)[samples.labels[rows]]) / 5
        by_weight, by_bias = slopes.T @ x * (lr_mult > 0), slopes.sum(0)
        shrink = min(1, 3 / np.sqrt((by_weight**2).sum() + (by_bias**2).sum())) / 2
        decay = 0.125 * (weight if penalty == "L2" else np.sign(weight))
        rate = 0.25 / 2**step
        weight_update = weight_update / 2 + rate * lr_mult * (by_weight * shrink + decay)
        bias_update = bias_update / 2 + rate * 2 * by_bias * shrink
        weight, bias = weight - weight_update, bias - bias_update
    head = load_run(tmp_path / "run").head
    np.testing.assert_allclose(head.weight.detach(), weight, atol=1e-5)
    np.testing.assert_allclose(head.bias.detach(), bias, atol=1e-5)


def test_a_net_that_ends_in_global_pooling_trains(nets, tmp_path):
    text = LINEAR % ((nets / "lsoftmax_lmdb" / "train_lmdb").as_posix(), 1, "L2")
    text = text.replace('"InnerProduct"', '"Convolution"').replace(
        "inner_product_param { num_output: 10 } }",
        "convolution_param { num_output: 10 kernel_size: 3 } }"
        'layer { type: "Pooling" bottom: "fc" top: "fc" pooling_param { global_pooling: true } }',
    )
    (tmp_path / "solver.prototxt").write_text(text)

    train_solver(tmp_path / "solver.prototxt", tmp_path / "run")

    model, pixels = load_run(tmp_path / "run"), torch.rand(2, 1, 28, 28) * 255
    assert metrics(tmp_path / "run")["loss"][0] == pytest.approx(0.5 * math.log(10))
    assert model(pixels).std() > 0
    torch.testing.assert_close(model(pixels), model.embed(pixels))


def test_fine_tuning_names_the_layers_that_start_afresh(example, tmp_path, caplog):
    solver = example("lsoftmax_lmdb", {'name: "logits"': 'name: "new"'})

    train_solver(solver, tmp_path / "run", weights=solver.parent / "final32.caffemodel", steps=1)

    assert "start afresh: new." in caplog.text


def test_the_seed_decides_the_first_weights(nets, tmp_path):
    def first_loss(name, seed):
        train_solver(
            nets / "lsoftmax_lmdb" / "solver.prototxt", tmp_path / name, steps=1, seed=seed
        )
        return metrics(tmp_path / name)["loss"]

    assert first_loss("a", None) == first_loss("b", 11) != first_loss("c", 12)


def test_settings_that_cannot_change_the_result_do_not(example, nets, tmp_path, caplog):
    harmless = (
        "debug_info: true snapshot_format: HDF5 snapshot_diff: true layer_wise_reduce: false "
        "momentum2: 0.5 delta: 0.1 rms_decay: 0.5"
    )
    edits = {
        "max_iter: 30": f"max_iter: 30 {harmless}",
        'type: "Accuracy"': 'type: "Accuracy" accuracy_param { top_k: 5 }',
        "backend: LMDB": "backend: LMDB rand_skip: 0 force_encoded_color: true scale: 9",
    }
    train_solver(nets / "lsoftmax_lmdb" / "solver.prototxt", tmp_path / "plain", steps=2)

    train_solver(example("lsoftmax_lmdb", edits), tmp_path / "run", steps=2)

    assert metrics(tmp_path / "run").tobytes() == metrics(tmp_path / "plain").tobytes()
    assert "leaves out the top_k of layer" in caplog.text


def test_a_solvers_own_weights_are_the_start_unless_others_are_given(example, tmp_path):
    listed = 'max_iter: 1 weights: "final32.caffemodel, init.caffemodel"'
    solver = example("lsoftmax_lmdb", {"max_iter: 30": listed})
    expected = np.load(solver.parent / "expected.npz")["loss_float32"][0]

    train_solver(solver, tmp_path / "own")
    train_solver(solver, tmp_path / "given", weights=solver.parent / "final32.caffemodel")

    assert metrics(tmp_path / "own")["loss"] == pytest.approx(expected, abs=1e-4)
    assert metrics(tmp_path / "given")["loss"] < expected - 0.1


def test_tests_use_batch_statistics_if_told_but_the_saved_model_never(small_solver, tmp_path):
    own = "batch_norm_param { use_global_stats: false }"
    fc = "inner_product_param { num_output: 10 bias_term: false weight_filler { type: 'msra' } }"
    solver, x, labels = small_solver(
        layer("BatchNorm", own, "bn") + layer("InnerProduct", fc, "a", "bn") + loss()
    )

    summary = train_solver(solver, tmp_path / "run")

    model = load_run(tmp_path / "run")
    logits = ((x - x.mean()) / x.std(correction=0)).flatten(1) @ model.head.weight.T
    assert summary["test_loss"] == pytest.approx(cross_entropy(logits, labels).item(), abs=1e-3)
    torch.testing.assert_close(model(x[:1]), model(x)[:1])


def test_a_run_of_version_1_keeps_its_pooling_and_resumes_as_it_would_have(nets, tmp_path):
    run = shutil.copytree(nets.parents[1] / "fixtures" / "caffe_run_v1", tmp_path / "run")
    text = (run / "run.json").read_text()
    (run / "run.json").write_text(text.replace("/tmp/example", (nets / "lsoftmax_lmdb").as_posix()))

    assert load_run(run).head.in_features == 4 * 4  # Caffe's pooling has a fifth window.
    assert resume_solver(RunFolder.open(run))["test_loss"] == pytest.approx(2.2199378, abs=1e-5)


def test_a_new_run_has_caffes_pooling(small_solver, tmp_path):
    pool = layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 7 }", "pool")
    fc = layer("InnerProduct", "inner_product_param { num_output: 10 }", "a", "pool")

    train_solver(small_solver(pool + fc + loss())[0], tmp_path / "run", steps=1)

    assert load_run(tmp_path / "run").head.in_features == 5 * 5


def test_training_runs_with_the_chosen_gpu_current(monkeypatch):
    current = []

    @contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(_train, "fit", lambda *_, **__: list(current))
    second = torch.device("cuda:1")

    assert _train._fit(SimpleNamespace(device=second), None, None) == [second]


TEST_ONLY = (
    'layer { name: "extra" type: "ReLU" bottom: "feat" top: "feat" include { phase: TEST } }'
)
MISTAKES = {
    "solver's type 'Adam'": {"momentum: 0.9": 'type: "Adam"'},
    "'clip_weights' is not supported": {"momentum: 0.9": "clip_weights: 9"},
    "lr_policy 'cosine'": {'"multistep"': '"cosine"'},
    "stepsize must be 1 or more": {'"multistep"': '"step"'},
    "max_iter must be 1 or more": {"max_iter: 30": ""},
    "only one test net": {"test_iter: 2": "test_iter: 2 test_iter: 2"},
    "there is no lost.prototxt in": {"net.prototxt": "lost.prototxt"},
    "there is no lost_lmdb in": {"test_lmdb": "lost_lmdb"},
    "LEVELDB": {"backend: LMDB": ""},
    "crop_size 40 does not fit": {"mean_value: 127.5": "crop_size: 40"},
    "one for each of the images' 1 channels": {"mean_value: 127.5": "mean_value: [1, 2, 3]"},
    "layer 'logits': labels must be from 0 to 7": {"num_output: 10": "num_output: 8"},
    "weights: there is no lost.caffemodel": {"momentum: 0.9": 'weights: "lost.caffemodel"'},
    "these differ: ['extra']": {'layer { name: "feat_act"': TEST_ONLY + 'layer { name: "feat_act"'},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_one_line_and_leaves_no_run(example, tmp_path, capsys, message):
    solver = example("lsoftmax_lmdb", MISTAKES[message])

    assert command("train", solver, "--out", tmp_path / "run") == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()
