"""Runs a Caffe solver in the ordinary training loop."""

import logging
from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from largemargin.caffe._build import Assembly, Weights
from largemargin.caffe._feeds import Feeds, labelled_by_row
from largemargin.caffe._files import naming, read_weights
from largemargin.caffe._layers.site import options_of
from largemargin.caffe._model import (
    Objective,
    as_model,
    blank,
    classifier,
    evaluate_as,
    make_transform,
)
from largemargin.caffe._plan import Plan
from largemargin.caffe._protobuf import Message, choice
from largemargin.caffe._sgd import CaffeSGD, learning_rate
from largemargin.caffe._sources import sampled_rows, wrapping_rows
from largemargin.data import find_change, load_batches, reload_splits, some_of
from largemargin.training import (
    CHECKPOINT,
    Job,
    RunFolder,
    check_idle,
    check_repeated,
    fit,
    resolve_device,
)

# What these settings ask for, every run does in its own way.
_REPLACED = (
    *("display", "average_loss", "snapshot_prefix", "snapshot_after_train"),
    *("test_initialization", "test_compute_loss", "debug_info", "snapshot_format", "snapshot_diff"),
)
_PRECISIONS = ("float32", "float64", "bfloat16", "float16")

_log = logging.getLogger(__name__)


def train_solver(
    solver: str | PathLike[str],
    out: str | PathLike[str],
    *,
    weights: str | PathLike[str] | None = None,
    data: str | PathLike[str] | None = None,
    image_size: tuple[int, int] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    precision: str = "float32",
    device: str = "auto",
    stop_after: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run a solver, as ``largemargin train solver.prototxt`` does, and return the run's summary.

    Args:
        solver: The solver's ``.prototxt``.
        out: A new or empty folder for the run.
        weights: A ``.caffemodel`` to start from, in place of the solver's ``weights``. Layers that
            it lacks start from their fillers.
        data: Any data set that ``largemargin train`` reads, in place of the nets' sources.
        image_size: The ``(height, width)`` that the images of ``data`` are stretched to.
        steps: In place of ``max_iter``.
        seed: In place of ``random_seed``. Without either, the seed is 0.
        precision: ``"float32"``, ``"float64"``, or autocast to ``"bfloat16"`` or ``"float16"``.
        device: ``"auto"`` follows ``solver_mode``, but uses the CPU if there is no GPU.
        stop_after: Pause once this many steps are finished.
        overwrite: Whether to replace a run that is already in ``out``.
    """
    if image_size is not None and data is None:
        raise ValueError("--image-size goes with --data. Otherwise the net's data layers set it.")
    if (steps is not None and steps < 1) or (seed is not None and seed < 0):
        raise ValueError(f"steps must be 1 or more and seed 0 or more, got {steps} and {seed}.")
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(_PRECISIONS)}, got {precision!r}.")
    RunFolder.check_free(Path(out), overwrite=overwrite)
    plan = Plan.read(Path(solver), own_data=data is None, own_weights=weights is None)
    plan.solver.max_iter = steps or plan.solver.max_iter
    plan.solver.random_seed = max(plan.solver.random_seed, 0) if seed is None else seed
    saved = _first_weights(plan, weights)
    feeds = Feeds.own(plan) if data is None else Feeds.of_data(plan, str(data), image_size)
    with naming(solver):
        job = _job(plan, feeds, saved, device, precision)
    if replaced := [name for name in _REPLACED if plan.solver.HasField(name)]:
        _log.info("The run folder's metrics and checkpoint stand in for %s.", ", ".join(replaced))

    settings = {
        **plan.settings(),
        "weights": _absolute(weights),
        "image_size": image_size,
        "precision": precision,
    }
    folder = RunFolder.plan(
        Path(out),
        kind="caffe",
        settings=settings,
        model=job.model,
        data=feeds.record,
        overwrite=overwrite,
    )
    return _fit(job, folder, stop_after)


def resume_solver(
    folder: RunFolder,
    *,
    data: str | PathLike[str] | None = None,
    device: str = "auto",
    stop_after: int | None = None,
    **repeated: Any,
) -> dict[str, Any]:
    """Continue a run that `train_solver` began, as if it had never stopped.

    The solver and the nets are those that the folder holds. Their sources must be where they were.

    Args:
        folder: The run.
        data: Where the data set that replaces the sources lies now, if it has moved.
        device: As for `train_solver`.
        stop_after: As for `train_solver`.
        **repeated: Its other options may be given again, but must not differ.
    """
    settings = folder.settings
    plan = Plan.from_settings(settings)
    started = {
        "weights": settings["weights"],
        "image_size": settings["image_size"] and tuple(settings["image_size"]),
        "steps": plan.solver.max_iter,
        "seed": plan.solver.random_seed,
        "precision": settings["precision"],
    }
    if "weights" in repeated:
        repeated["weights"] = _absolute(repeated["weights"])
    check_repeated(folder, repeated, started)
    check_idle(folder.path)
    feeds = _reopen_feeds(folder, plan, None if data is None else str(data), started["image_size"])
    saved = {} if (folder.path / CHECKPOINT).exists() else _first_weights(plan, settings["weights"])
    job = _job(plan, feeds, saved, device, settings["precision"])
    return _fit(job, folder, stop_after)


def _fit(job: Job, folder: RunFolder, stop_after: int | None) -> dict[str, Any]:
    # Each step seeds the current GPU, which is number 0 until told otherwise. -1 changes nothing.
    with torch.cuda.device(job.device if job.device.type == "cuda" else -1):
        return fit(job, folder, stop_after=stop_after)


def _first_weights(plan: Plan, given: str | PathLike[str] | None) -> Weights:
    """Read the given file, or else the solver's own. A later file's layers win."""
    paths = plan.solver.weights if given is None else [given]
    return {name: blobs for path in paths for name, blobs in read_weights(Path(path)).items()}


def _absolute(path: str | PathLike[str] | None) -> str | None:
    return None if path is None else str(Path(path).resolve())


def _reopen_feeds(
    folder: RunFolder, plan: Plan, data: str | None, image_size: tuple[int, int] | None
) -> Feeds:
    """Open a run's data again, and refuse it if it has changed."""
    if folder.data and folder.data["path"]:
        return Feeds.of_splits(plan, reload_splits(folder.data, data), image_size)
    if data is not None:
        raise ValueError(f"{folder.path} was started on its nets' own sources, without --data.")
    feeds = Feeds.own(plan, plain=bool(folder.image_format and folder.image_format.plain))
    if folder.data:
        test = feeds.test.samples if feeds.tested else None
        change = find_change(folder.data, feeds.train.samples, test)
    else:  # Format version 1 knows its data by this digest alone.
        same = feeds.train.samples.fingerprint() == folder.settings["fingerprint"]
        change = None if same else "its samples have changed"
    if change:
        source = options_of(plan.train_source).source
        raise ValueError(f"{source} is not the data that {folder.path} was started on: {change}")
    return feeds


def _job(plan: Plan, feeds: Feeds, weights: Weights, device: str, precision: str) -> Job:
    solver, place = plan.solver, _device(plan.solver, device)
    train_format, test_format = feeds.train.image_format, feeds.test.image_format
    augment = make_transform(plan.train_source, train_format, feeds.train.mean, random=True)
    transform = make_transform(plan.test_source, test_format, feeds.test.mean, random=False)
    assembly = _seeded_net(plan, weights, augment.output_shape)
    net, head = assembly.net, assembly.net.head
    assert head is not None
    if plan.test_net is not None:
        evaluate_as(assembly, blank(plan.test_net, "TEST", transform.output_shape))
    if precision == "float64":  # Not a precision to autocast to, but one to hold everything in.
        for module in (augment, transform, net):
            module.double()

    with naming(f"layer {_classifier_name(assembly)!r}"):
        names = feeds.class_names(head.num_classes, head.ignore_index)
    train = labelled_by_row(feeds.train.samples, names, head.ignore_index).prepared(train_format)
    batch_size = options_of(plan.train_source).batch_size
    # Other data sets may be sorted by class, where Caffe's were shuffled when they were made.
    shuffled = feeds.substituted or plan.train_source.image_data_param.shuffle

    def batches(first_step: int) -> Iterator[tuple[Tensor, Tensor]]:
        seed = solver.random_seed if shuffled else None
        rows = wrapping_rows(len(train), batch_size, first_step * solver.iter_size, seed)
        return load_batches(train, train_format, rows)

    job = Job(
        as_model(net, transform, names, test_format),
        CaffeSGD(assembly, solver),
        solver.max_iter,
        batches,
        partial(learning_rate, solver),
        objective=Objective(augment, net),
        test_interval=solver.test_interval,
        checkpoint_interval=solver.snapshot,
        accumulate=solver.iter_size,
        seed=solver.random_seed,
        device=place,
        precision="float32" if precision == "float64" else precision,
    )
    if feeds.tested:
        test = labelled_by_row(feeds.test.samples, names, head.ignore_index)
        size = options_of(plan.test_source).batch_size
        if not feeds.substituted:
            test = test.select(sampled_rows(len(test), solver.test_iter[0] * size))
        rows = np.split(np.arange(len(test)), range(size, len(test), size))
        job.test_batches = partial(load_batches, test.prepared(test_format), test_format, rows)
    _log.info(
        "%s training images of %s, in %s classes. %s, %s steps of %s, on %s.",
        *(f"{len(train):,}", " x ".join(map(str, train_format.shape)), f"{len(names):,}"),
        *(head.margin, f"{solver.max_iter:,}", batch_size * solver.iter_size, place),
    )
    return job


def _seeded_net(plan: Plan, weights: Weights, shape: tuple[int, ...]) -> Assembly:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(plan.solver.random_seed)
        assembly = classifier(plan.train_net, "TRAIN", weights, shape)
    if weights and not assembly.loaded:
        raise ValueError(f"no layer is named as in the .caffemodel: {some_of(list(weights))}.")
    if weights:  # A run is rebuilt from its text alone, so the weights must not shape the net.
        rebuilt = blank(plan.train_net, "TRAIN", shape).net
        if rebuilt.state_dict().keys() != assembly.net.state_dict().keys():
            raise ValueError(
                f"layer {assembly.output.name!r}: its filler gives all classes one fixed scale, "
                "but those in the .caffemodel differ. Give it an lr_mult above 0."
            )
    if weights and assembly.filled:
        fresh = some_of(assembly.filled, most=10)
        _log.warning("These layers are not in the .caffemodel, and start afresh: %s.", fresh)
    return assembly


def _classifier_name(assembly: Assembly) -> str:
    """Return the first layer of those that have a value for each class."""
    node = assembly.output
    while node.inputs and node.inputs[0].shape[1:2] == node.shape[1:2]:
        node = node.inputs[0]
    return node.name


def _device(solver: Message, name: str) -> torch.device:
    if name == "auto":
        on_gpu = choice(solver, "solver_mode") == "GPU" and torch.cuda.is_available()
        name = f"cuda:{solver.device_id}" if on_gpu else "cpu"
    return resolve_device(name)
