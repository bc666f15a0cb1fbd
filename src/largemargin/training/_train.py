"""Starting and resuming a run from a data set and settings."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from largemargin.data import reload_splits
from largemargin.models import PretrainedModel
from largemargin.training._checkpoints import load_weights
from largemargin.training._earlier import Earlier
from largemargin.training._frozen import fine_tuning_job, frozen_job
from largemargin.training._job import Job
from largemargin.training._loop import fit
from largemargin.training._margins import build_margin
from largemargin.training._processes import (
    on_first_process,
    process_group,
    resolve_device,
    world_size,
)
from largemargin.training._recipe import build_job
from largemargin.training._review import write_review
from largemargin.training._run_folder import CHECKPOINT, MISTAKES, WEIGHTS, RunFolder, check_idle
from largemargin.training._saved import KIND, rebuild_model, recorded, saved_settings
from largemargin.training._settings import Settings
from largemargin.training._shards import head_to_train, is_sharded
from largemargin.training._start import Start, first_model, start_run, with_trunk_features

_log = logging.getLogger(__name__)


def train(
    data: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    test_data: str | Path | None = None,
    start_from: str | Path | None = None,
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
        start_from: A run to go on from. The classes become those of ``data``.
        overwrite: Whether to replace a run that is already in ``out``.
        device: As for :func:`resolve_device`.
        workers: Processes that decode images which do not fit in memory.
        stop_after: Pause once this many steps are finished.
    """
    settings = settings or Settings()
    earlier = None if start_from is None else Earlier.open(start_from, out)
    settings = earlier.inherited(settings) if earlier else replace(settings, architecture=None)
    settings = settings.with_defaults(pretrained=settings.fine_tune or None)
    # A mistake shows before any work.
    build_margin(settings.margin or "lsoftmax", settings.margin_options)
    place = resolve_device(device)
    with process_group(place):
        if settings.sharded and world_size() == 1:
            raise ValueError(
                "sharded needs several processes: "
                "torchrun --nproc-per-node N -m largemargin train DATA --out RUN --sharded"
            )
        on_first_process(lambda: RunFolder.check_free(out, overwrite=overwrite))
        start = start_run(data, test_data, settings, earlier, place, workers)
        model, splits = start.model, start.splits
        job = _prepare(start, place, workers)
        settings = replace(start.settings, embedding_size=model.head.in_features)
        in_features = None if model.image_format else splits.train.inputs.shape[1]
        folder = RunFolder.plan(
            out,
            kind=KIND,
            settings=recorded(settings, in_features, start_from),
            model=model,
            data=splits.record,
            overwrite=overwrite,
        )
        return _fit(start, job, folder, stop_after)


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
        if (folder.path / CHECKPOINT).exists() or (folder.path / WEIGHTS).exists():
            model = rebuild_model(folder, head_type=head_to_train(settings.sharded))
            start = Start(settings, splits, model.to(place))
            if isinstance(start.model, PretrainedModel):  # The features need the trunk's weights.
                load_weights(folder, start.model)
            start = with_trunk_features(start, workers)
        else:
            origin = folder.settings.get("start_from")
            earlier = Earlier.open(origin, folder.path) if origin else None
            start = first_model(settings, splits, earlier, place, workers)
        return _fit(start, _prepare(start, place, workers), folder, stop_after)


def _prepare(start: Start, device: torch.device, workers: int | None) -> Job:
    model, settings = start.model, start.settings
    train, test = start.splits.train, start.splits.test
    if test:  # Test data of another kind or width should fail now, not after training.
        model.preprocess(test.read([0], model.image_format).to(device))
    state = ", frozen," if settings.frozen else ", fine-tuned," if settings.fine_tune else ""
    _log.info(
        "Backbone %s%s with %s, %s steps of %s, on %s in %s.",
        *(
            settings.backbone,
            state,
            "softmax" if settings.margin == "softmax" else model.head.margin,
        ),
        *(f"{settings.steps:,}", settings.batch_size, device, settings.precision),
    )
    if not isinstance(model, PretrainedModel):
        return build_job(model, settings, train, test, device, workers)
    if settings.fine_tune:
        return fine_tuning_job(model, settings, train, test, device, workers)
    assert start.views is not None
    return frozen_job(model, settings, start.views, test, device, workers)


def _fit(start: Start, job: Job, folder: RunFolder, stop_after: int | None) -> dict[str, Any]:
    summary = fit(job, folder, stop_after=stop_after)

    def review() -> None:
        model = start.model
        train, test = start.splits.train, start.splits.test
        file, trained = folder.path / MISTAKES, job.steps * (start.settings.batch_size or 0)
        write_review(file, model.to(job.device), train, test, start.features, trained)

    if summary["finished"] and is_sharded(start.model):
        review()  # Its predictions take every process.
    elif summary["finished"]:
        on_first_process(review)
    return summary
