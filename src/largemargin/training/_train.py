"""Starting and resuming a run from a data set and settings."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from largemargin.data import ImageFormat, Samples, Splits, load_splits, some_of
from largemargin.models import Model, timm_config
from largemargin.training._job import Job
from largemargin.training._loop import fit
from largemargin.training._margins import complete_options
from largemargin.training._processes import (
    fastest_precision,
    on_first_process,
    process_group,
    resolve_device,
    world_size,
)
from largemargin.training._recipe import build_job, build_model, initialize_from
from largemargin.training._run_folder import CHECKPOINT, RunFolder
from largemargin.training._settings import (
    Settings,
    resolve_embedding,
    resolve_inputs,
    resolve_schedule,
)
from largemargin.training._shards import shard_head

KIND = "standard"

_log = logging.getLogger(__name__)


def train(
    data: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    test_data: str | Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    stop_after: int | None = None,
) -> dict[str, Any]:
    """Train a model, as ``largemargin train`` does, and return the run's summary.

    Args:
        data: Any data set that :func:`load_splits` opens.
        out: A new or empty folder for the run.
        settings: The recipe. What it leaves open is chosen from the data.
        test_data: Another data set to test on.
        overwrite: Whether to replace a run that is already in ``out``.
        device: As for :func:`resolve_device`.
        workers: Processes that decode images which do not fit in memory.
        stop_after: Pause once this many steps are finished.
    """
    settings = settings or Settings()
    options = complete_options(settings.margin, settings.margin_options)
    place = resolve_device(device)
    with process_group(place):
        if settings.sharded and world_size() == 1:
            raise ValueError(
                "sharded needs several processes: "
                "torchrun --nproc-per-node N -m largemargin train DATA --out RUN --sharded"
            )
        on_first_process(lambda: RunFolder.check_free(out, overwrite=overwrite))
        splits = _load(data, test_data, settings)
        settings, inputs = _resolve(replace(settings, margin_options=options), splits.train, place)
        settings = resolve_embedding(settings, inputs)
        model = build_model(settings, inputs, splits.train.class_names, download=True)
        job = _prepare(model, settings, splits, place, workers)
        # Only now, so that a mistake in the data or the settings costs no earlier run.
        folder = RunFolder.create(
            out,
            kind=KIND,
            settings={**asdict(settings), "in_features": None if model.image_format else inputs},
            model=model,
            data=splits.record,
            overwrite=overwrite,
        )
        return fit(job, folder, stop_after=stop_after)


def resume(
    folder: RunFolder,
    data: str | Path | None = None,
    *,
    test_data: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    stop_after: int | None = None,
) -> dict[str, Any]:
    """Continue a run that :func:`train` began, to the result that it would have reached unbroken.

    Args:
        folder: The run.
        data: Where its data set lies now, if that has moved.
        test_data: Likewise.
        device: As for :func:`train`.
        workers: As for :func:`train`.
        stop_after: As for :func:`train`.
    """
    settings, place = saved_settings(folder), resolve_device(device)
    assert folder.data is not None
    data = data or folder.data["path"]
    with process_group(place):
        splits = _load(data, test_data or folder.data["test_path"], settings)
        if any(splits.record[key] != folder.data[key] for key in ("fingerprint", "test_fraction")):
            raise ValueError(f"{data} is not the data that {folder.path} was started on")
        model = rebuild_model(folder, download=not (folder.path / CHECKPOINT).exists())
        return fit(_prepare(model, settings, splits, place, workers), folder, stop_after=stop_after)


def saved_settings(folder: RunFolder) -> Settings:
    """Return the resolved settings of a run that :func:`train` began."""
    try:
        return Settings(**{k: v for k, v in folder.settings.items() if k != "in_features"})
    except TypeError as error:
        raise ValueError(f"{folder.path} has settings that this release lacks: {error}") from error


def rebuild_model(folder: RunFolder, *, download: bool = False) -> Model:
    """Return the untrained model of a run that :func:`train` began."""
    inputs = folder.image_format or folder.settings["in_features"]
    return build_model(saved_settings(folder), inputs, folder.class_names, download=download)


def _load(data: str | Path, test_data: str | Path | None, settings: Settings) -> Splits:
    fraction, seed = settings.test_fraction, settings.split_seed
    return load_splits(data, test_data=test_data, test_fraction=fraction, split_seed=seed)


def _resolve(
    settings: Settings, samples: Samples, device: torch.device
) -> tuple[Settings, ImageFormat | int]:
    """Fill in every open setting, and return the format or width of the model's inputs too."""
    natural = samples.natural_format()
    settings = resolve_schedule(resolve_inputs(settings, natural, device), len(samples))
    if natural is None:
        return settings.with_defaults(precision="float32"), samples.inputs.shape[1]
    if settings.uses_timm:
        published_size = tuple(timm_config(str(settings.backbone)).input_size[1:])
        settings = settings.with_defaults(image_size=published_size)
    assert settings.image_size is not None
    image_format = ImageFormat(3 if settings.uses_timm else natural.channels, *settings.image_size)
    return settings.with_defaults(precision=fastest_precision(device)), image_format


def _prepare(
    model: Model, settings: Settings, splits: Splits, device: torch.device, workers: int | None
) -> Job:
    train = splits.train.prepared(model.image_format)
    test = splits.test.prepared(model.image_format) if splits.test else None
    initialize_from(model, settings, train)
    if test:  # Test data of another kind or width should fail now, not after training.
        model.preprocess(test.read([0], model.image_format))
    shape = model.image_format.shape if model.image_format else train.inputs.shape[1:]
    _log.info(
        "%s training and %s test samples of %s, in %s classes: %s.",
        *(f"{len(train):,}", f"{len(test or ()):,}", " x ".join(map(str, shape))),
        *(f"{len(train.class_names):,}", some_of(train.class_names)),
    )
    _log.info(
        "Backbone %s with %s, %s steps of %s, on %s in %s.",
        *(settings.backbone, "softmax" if settings.margin == "softmax" else model.head.margin),
        *(f"{settings.steps:,}", settings.batch_size, device, settings.precision),
    )
    if settings.sharded and world_size() > 1:  # One process may finish what several began.
        shard_head(model)
    return build_job(model, settings, train, test, device, workers)
