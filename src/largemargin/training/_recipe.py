"""The model, optimiser and batches that a run's settings stand for."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from largemargin.data import ImageFormat, Samples, load_batches, ordered_rows, shuffled_rows
from largemargin.head import MarginHead
from largemargin.models import (
    Model,
    Standardize,
    paper_cnn,
    perceptron,
    small_cnn,
    timm_config,
    timm_net,
)
from largemargin.training._augment import augment
from largemargin.training._job import Batch, Job
from largemargin.training._margins import build_margin
from largemargin.training._processes import rank, world_size
from largemargin.training._settings import Settings

_PAPER_DEPTHS = {"paper-mnist": 3, "paper-cifar10": 4}
_WARMUP_SHARE = 0.05
_TESTS_A_RUN = 10
_NEW_LAYER_LR_MULT = 10
_VALUES_MEASURED = 2**23


def build_model(
    settings: Settings, inputs: ImageFormat | int, class_names: list[str], *, download: bool = False
) -> Model:
    """Return an untrained model for images of a format, or for this many features."""
    name, size = settings.backbone, settings.embedding_size
    assert name is not None
    assert size is not None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if isinstance(inputs, int):
            backbone = perceptron(inputs, size, hidden=name == "mlp")
        elif settings.uses_timm:
            backbone = timm_net(name, inputs, size, pretrained=settings.pretrained and download)
        elif name in _PAPER_DEPTHS:
            backbone = paper_cnn(inputs, size, _PAPER_DEPTHS[name])
        else:
            backbone = small_cnn(inputs, size)
        head = MarginHead(
            size,
            len(class_names),
            build_margin(settings.margin, settings.margin_options),
            sub_centers=settings.sub_centers,
            label_smoothing=settings.label_smoothing,
            sample_rate=settings.sample_rate,
        )
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    image_format = None if isinstance(inputs, int) else inputs
    return Model(
        Standardize(inputs), backbone, head, class_names=class_names, image_format=image_format
    )


def standardize_for(model: Model, settings: Settings, train: Samples) -> None:
    """Set the model's input mean and deviation: the pretrained weights', or else the data's."""
    assert isinstance(model.preprocess, Standardize)
    if settings.pretrained:
        config = timm_config(str(settings.backbone))
        mean, std = 255 * torch.tensor(config.mean), 255 * torch.tensor(config.std)
    elif model.image_format is None:
        # Of every row: a rare feature that a sample missed would keep its raw scale.
        std, mean = torch.std_mean(torch.from_numpy(train.inputs), dim=0)
    else:
        count = min(len(train), max(2, _VALUES_MEASURED // math.prod(model.image_format.shape)))
        images = train.read(np.linspace(0, len(train) - 1, count, dtype=int), model.image_format)
        std, mean = torch.std_mean(images.float(), dim=(0, 2, 3))
    model.preprocess.set_statistics(mean, std)


def build_job(
    model: Model,
    settings: Settings,
    train: Samples,
    test: Samples | None,
    device: torch.device,
    workers: int | None,
) -> Job:
    """Return the job that trains ``model`` by fully resolved settings."""
    steps, batch_size, image_format = settings.steps, settings.batch_size, model.image_format
    assert steps is not None
    assert batch_size is not None
    batch_size = min(batch_size, len(train))
    if batch_size < 2 * world_size():
        raise ValueError(f"batch_size must be at least 2 for each of {world_size()} processes")

    def batches(first_step: int) -> Iterator[Batch]:
        rows = shuffled_rows(len(train), batch_size, settings.seed, first_step)
        own_rows = (batch[rank() :: world_size()] for batch in rows)
        return load_batches(train, image_format, own_rows, workers)

    def test_batches() -> Iterator[Batch]:
        assert test is not None
        return load_batches(test, image_format, ordered_rows(len(test), image_format), workers)

    return Job(
        model,
        _build_optimizer(model.to(device), settings),
        steps,
        batches,
        partial(_learning_rate, settings),
        objective=_Augmented(model, settings),
        test_batches=test_batches if test else None,
        test_interval=max(math.ceil(steps / _TESTS_A_RUN), min(len(train) // batch_size, 1000)),
        seed=settings.seed,
        device=device,
        precision=str(settings.precision),
    )


class _Augmented(nn.Module):
    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__()
        self.model, self.kind, self.mirror = model, str(settings.augment), settings.mirror

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.model(augment(inputs, self.kind, self.mirror), labels)


def _learning_rate(settings: Settings, step: int) -> float:
    assert settings.lr is not None
    assert settings.steps is not None
    if settings.lr_drops:
        return settings.lr * 0.1 ** sum(step >= drop for drop in settings.lr_drops)
    warmup = (step + 1) / (_WARMUP_SHARE * settings.steps)
    return settings.lr * min(warmup, (1 + math.cos(math.pi * step / settings.steps)) / 2)


def _build_optimizer(model: Model, settings: Settings) -> torch.optim.Optimizer:
    trunk = "backbone.0."  # A timm model, before the projection.
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        is_new = settings.pretrained and not name.startswith(trunk)
        decays = parameter.ndim > 1 or settings.optimizer == "nesterov"
        key = (_NEW_LAYER_LR_MULT if is_new else 1, (settings.weight_decay or 0) * decays)
        groups.setdefault(key, []).append(parameter)
    parameters: list[dict[str, Any]] = [
        {"params": members, "lr_mult": lr_mult, "weight_decay": decay}
        for (lr_mult, decay), members in groups.items()
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(parameters)
    return torch.optim.SGD(parameters, momentum=0.9, nesterov=settings.optimizer == "nesterov")
