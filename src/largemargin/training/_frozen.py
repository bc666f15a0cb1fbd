"""The jobs of a model with a pretrained trunk: on its features, or fine-tuning it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from largemargin.data import Samples
from largemargin.margins import CosFace
from largemargin.models import PretrainedModel
from largemargin.training._augment import augment
from largemargin.training._features import trunk_features
from largemargin.training._job import Batch, Job
from largemargin.training._recipe import build_job, test_batches
from largemargin.training._settings import Settings, resolve_schedule

_LEAST_SCALE = 16.0
_FEW, _LEAST_ZOOMED = 2000, 160
_RIM = 0.15  # Of each side, cut off at both ends by `zoom`.


def resolve_frozen(settings: Settings, train: Samples) -> Settings:
    """Choose the margin that follows a pretrained trunk, and the views of a frozen one."""
    if settings.margin is None and not settings.margin_options:
        # With few classes, a margin only fits the training samples' noise.
        classes = len(train.class_names)
        scale = max(_LEAST_SCALE, float(CosFace().for_classes(classes).scale or 0))
        options = {"m": min(0.2, classes / 250), "scale": scale}
        settings = replace(settings, margin="cosface", margin_options=options)
    if not settings.frozen:
        return settings
    # A second view doubles the cost, and pays only for few images with detail to enlarge.
    natural = train.natural_format() if len(train) <= _FEW else None
    zooms = natural is not None and min(natural.height, natural.width) >= _LEAST_ZOOMED
    return settings.with_defaults(augment="zoom" if zooms else "none")


def frozen_stage(settings: Settings, train: Samples) -> Settings:
    """Return the settings of the frozen solution that a fine-tuning run goes on from."""
    own = ("epochs", "steps", "batch_size", "optimizer", "lr", "weight_decay", "augment")
    unset: dict[str, Any] = dict.fromkeys(own)
    frozen = replace(settings, fine_tune=False, lr_drops=(), mirror=False, **unset)
    return resolve_schedule(resolve_frozen(frozen, train), len(train))


def with_features(samples: Samples, features: Tensor) -> Samples:
    """Return the samples with features in place of their images."""
    return Samples(features.numpy(), samples.labels, samples.class_names, samples.names)


def training_views(
    model: PretrainedModel, settings: Settings, train: Samples, workers: int | None
) -> Samples:
    """Return the features of all images, and then of one more view for each kind of distortion."""
    precision = str(settings.precision)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        views = [
            trunk_features(model, train, precision, view=view, together=True, workers=workers)
            for view in (None, *_distortions(settings))
        ]
    return with_features(train.select(np.tile(np.arange(len(train)), len(views))), torch.cat(views))


def frozen_job(
    model: PretrainedModel,
    settings: Settings,
    views: Samples,
    test: Samples | None,
    device: torch.device,
    workers: int | None,
) -> Job:
    """Return the job that trains the neck and the head on `training_views`."""
    if test:  # In float32, as `predict` computes them.
        test = with_features(test, trunk_features(model, test, together=True, workers=workers))
    model.trunk.requires_grad_(False)
    settings = replace(settings, augment="none", mirror=False, precision="float32")
    return build_job(model, settings, views, test, device, workers)


def fine_tuning_job(
    model: PretrainedModel,
    settings: Settings,
    train: Samples,
    test: Samples | None,
    device: torch.device,
    workers: int | None,
) -> Job:
    """Return the job that trains the trunk too. A test costs about an epoch, so there is one."""

    def tested() -> Iterator[Batch]:
        assert test is not None
        features = trunk_features(model, test, workers=workers)
        return test_batches(with_features(test, features), None, workers)

    model.trunk.requires_grad_(True)
    job = build_job(model, settings, train, None, device, workers)
    return replace(job, test_batches=tested if test else None, test_interval=0)


def _distortions(settings: Settings) -> Iterator[Callable[[Tensor], Tensor]]:
    if settings.mirror:
        yield lambda images: images.flip(3)
    if settings.augment == "zoom":
        yield _zoomed
    elif settings.augment != "none":
        yield lambda images: augment(images, str(settings.augment), settings.mirror).round().byte()


def _zoomed(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    top, left = round(_RIM * height), round(_RIM * width)
    middle = images[..., top : height - top, left : width - left]
    return F.interpolate(middle, (height, width), mode="bicubic", antialias=True)
