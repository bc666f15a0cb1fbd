"""Starting and resuming a run from a data set and settings."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from largemargin.data import ImageFormat, Samples, Splits, load_splits, reload_splits
from largemargin.models import Model, timm_config
from largemargin.training._job import Job
from largemargin.training._loop import fit
from largemargin.training._margins import build_margin, complete_options
from largemargin.training._processes import (
    fastest_precision,
    on_first_process,
    process_group,
    resolve_device,
    world_size,
)
from largemargin.training._recipe import build_job, build_model, initialize_from
from largemargin.training._run_folder import CHECKPOINT, RunFolder, check_idle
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
    build_margin(settings.margin, settings.margin_options)  # A mistake shows before any work.
    place = resolve_device(device)
    with process_group(place):
        if settings.sharded and world_size() == 1:
            raise ValueError(
                "sharded needs several processes: "
                "torchrun --nproc-per-node N -m largemargin train DATA --out RUN --sharded"
            )
        on_first_process(lambda: RunFolder.check_free(out, overwrite=overwrite))
        settings, splits = _load(data, test_data, settings, place)
        classes = len(splits.train.class_names)
        options = complete_options(settings.margin, settings.margin_options, classes)
        inputs = splits.image_format or splits.train.inputs.shape[1]
        settings = resolve_embedding(replace(settings, margin_options=options), inputs)
        model = build_model(settings, inputs, splits.train.class_names, download=True)
        job = _prepare(model, settings, splits, place, workers)
        folder = RunFolder.plan(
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
    with process_group(place):
        on_first_process(lambda: check_idle(folder.path))
        splits = reload_splits(folder.data, data, test_data)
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


def _load(
    data: str | Path, test_data: str | Path | None, settings: Settings, device: torch.device
) -> tuple[Settings, Splits]:
    """Open the data, and fill in every open setting from it."""

    def choose_format(samples: Samples) -> ImageFormat | None:
        nonlocal settings
        settings, image_format = _resolve_inputs(settings, samples, device)
        resolve_schedule(settings, len(samples))  # Any mistake shows before the long pass.
        return image_format

    splits = load_splits(
        data,
        test_data=test_data,
        test_fraction=settings.test_fraction,
        split_seed=settings.split_seed,
        choose_format=choose_format,
    )
    return resolve_schedule(settings, len(splits.train)), splits


def _resolve_inputs(
    settings: Settings, samples: Samples, device: torch.device
) -> tuple[Settings, ImageFormat | None]:
    natural = samples.natural_format()
    settings = resolve_inputs(settings, natural, device)
    if natural is None:
        return settings.with_defaults(precision="float32"), None
    if settings.uses_timm:
        published_size = tuple(timm_config(str(settings.backbone)).input_size[1:])
        settings = settings.with_defaults(image_size=published_size)
    assert settings.image_size is not None
    image_format = ImageFormat(3 if settings.uses_timm else natural.channels, *settings.image_size)
    return settings.with_defaults(precision=fastest_precision(device)), image_format


def _prepare(
    model: Model, settings: Settings, splits: Splits, device: torch.device, workers: int | None
) -> Job:
    train, test = splits.train, splits.test
    initialize_from(model, settings, train)
    if test:  # Test data of another kind or width should fail now, not after training.
        model.preprocess(test.read([0], model.image_format))
    _log.info(
        "Backbone %s with %s, %s steps of %s, on %s in %s.",
        *(settings.backbone, "softmax" if settings.margin == "softmax" else model.head.margin),
        *(f"{settings.steps:,}", settings.batch_size, device, settings.precision),
    )
    if settings.sharded and world_size() > 1:  # One process may finish what several began.
        shard_head(model)
    return build_job(model, settings, train, test, device, workers)
