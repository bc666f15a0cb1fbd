"""The model, optimiser and batches that a run's settings stand for."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from largemargin.data import ImageFormat, Samples, load_batches, ordered_rows, shuffled_rows
from largemargin.head import MarginHead
from largemargin.models import (
    Model,
    ResidualNeck,
    Standardize,
    paper_cnn,
    perceptron,
    residual_cnn,
    small_cnn,
    timm_config,
    timm_net,
)
from largemargin.optim import FusedAdamW, FusedSGD
from largemargin.training._augment import augment
from largemargin.training._inference import evaluating
from largemargin.training._job import Batch, Job
from largemargin.training._margins import build_margin, parse_rule
from largemargin.training._processes import rank, world_size
from largemargin.training._settings import RESIDUAL_CNNS, Settings
from largemargin.training._shards import is_sharded

_PAPER_DEPTHS = {"paper-mnist": 3, "paper-cifar10": 4}
_WARMUP_SHARE = 0.05
_TESTS_A_RUN = 10
_NEW_LAYER_LR_MULT = 10
_VALUES_MEASURED = 2**23
_FIRST_LOGIT = 5  # Of a feature that points at its class's mean.
_UNWARPED_SHARE = 0.05
_LARGE_HEAD = 2**24  # Weights.


def build_model(
    settings: Settings, inputs: ImageFormat | int, class_names: list[str], *, download: bool = False
) -> Model:
    """Return an untrained model for images of a format, or for this many features."""
    size = settings.embedding_size
    assert size is not None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        backbone = _build_backbone(settings, inputs, size, download)
        head = MarginHead(
            size,
            len(class_names),
            build_margin(settings.margin, settings.margin_options),
            rivals=None if settings.rivals is None else parse_rule(settings.rivals),
            bias=settings.bias,
            learn_scale=settings.learn_scale,
            class_offset=torch.zeros(len(class_names)) if settings.logit_adjustment else None,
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


def _build_backbone(
    settings: Settings, inputs: ImageFormat | int, size: int, download: bool
) -> nn.Module:
    name = str(settings.backbone)
    if isinstance(inputs, int):
        if name == "residual-mlp":
            return ResidualNeck(inputs, size)
        return perceptron(inputs, size, hidden=name == "mlp")
    if settings.uses_timm:
        return timm_net(name, inputs, size, pretrained=settings.pretrained and download)
    if name in RESIDUAL_CNNS:
        return residual_cnn(inputs, size, small=name == "residual-small")
    if name in _PAPER_DEPTHS:
        return paper_cnn(inputs, size, _PAPER_DEPTHS[name])
    return small_cnn(inputs, size)


def initialize_from(model: Model, settings: Settings, train: Samples) -> None:
    """Set those parts of an untrained model that come from the training samples."""
    if model.head.class_offset is not None:
        counts = np.bincount(train.labels, minlength=model.head.num_classes).clip(1)
        offsets = settings.logit_adjustment * np.log(counts / counts.sum())
        model.head.class_offset.copy_(torch.from_numpy(offsets))
    _standardize(model, settings, train)
    if isinstance(model.backbone, ResidualNeck):
        _start_at_class_means(model, train)


def _start_at_class_means(model: Model, train: Samples) -> None:
    head, labels = model.head, torch.from_numpy(train.labels)
    features = torch.from_numpy(train.inputs)
    sums = features.new_zeros(head.num_classes, features.shape[1]).index_add_(0, labels, features)
    with evaluating(model):
        # The untrained neck is affine, so it maps a class's mean to the mean of its embeddings.
        means = model.embed(sums / labels.bincount()[:, None])
        directions = F.normalize(means).repeat_interleave(head.sub_centers, dim=0)
        # A little of the random start tells sub-centres apart, and classes with the same mean.
        directions = F.normalize(directions + 0.05 * F.normalize(head.weight))
        length = 1 if head.margin.normalize_weight else _FIRST_LOGIT / math.sqrt(head.in_features)
        head.weight.copy_(length * directions)


def _standardize(model: Model, settings: Settings, train: Samples) -> None:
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

    objective = _Augmented(model, settings)

    def batches(first_step: int) -> Iterator[Batch]:
        rows = shuffled_rows(len(train), batch_size, settings.seed, first_step)
        own_rows = (batch[rank() :: world_size()] for batch in rows)
        loaded = load_batches(train, image_format, own_rows, workers)
        for step, batch in enumerate(loaded, first_step):
            objective.kind = _augmentation(settings, step)
            yield batch

    def test_batches() -> Iterator[Batch]:
        assert test is not None
        return load_batches(test, image_format, ordered_rows(len(test), image_format), workers)

    return Job(
        model,
        _build_optimizer(model.to(device), settings),
        steps,
        batches,
        partial(_learning_rate, settings),
        objective=objective,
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


def _augmentation(settings: Settings, step: int) -> str:
    assert settings.steps is not None
    # Resampling blurs. The last steps fit batch normalisation to images as sharp as a user's.
    if settings.augment == "warp" and step >= (1 - _UNWARPED_SHARE) * settings.steps:
        return "none"
    return str(settings.augment)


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
        decays = decays and name not in ("head.scale_logit", "head.margin_bias")
        key = (_NEW_LAYER_LR_MULT if is_new else 1, (settings.weight_decay or 0) * decays)
        groups.setdefault(key, []).append(parameter)
    parameters: list[dict[str, Any]] = [
        {"params": members, "lr_mult": lr_mult, "weight_decay": decay}
        for (lr_mult, decay), members in groups.items()
    ]
    nesterov = settings.optimizer == "nesterov"
    if _is_large(model):
        optimizer = (
            FusedAdamW(model.head)
            if settings.optimizer == "adamw"
            else FusedSGD(model.head, momentum=0.9, nesterov=nesterov)
        )
        optimizer.param_groups.clear()  # Checkpoints number the parameters by these groups.
        for group in parameters:
            optimizer.add_param_group(group)
        return optimizer
    # If float16 overflows in the first step, fused SGD leaves its momentum uninitialised.
    fused = model.head.weight.device.type in ("cpu", "cuda") and settings.precision != "float16"
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(parameters, fused=fused or None)
    return torch.optim.SGD(parameters, momentum=0.9, nesterov=nesterov, fused=fused or None)


def _is_large(model: Model) -> bool:
    """Whether the head's gradient is worth doing without. DDP needs that of a head it copies."""
    head = model.head
    numbers = head.num_classes * head.sub_centers * head.in_features
    return numbers >= _LARGE_HEAD and (world_size() == 1 or is_sharded(model))
