"""The model, optimiser and batches that a run's settings stand for."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from largemargin._core.means import point_at_means
from largemargin.data import ImageFormat, Samples, load_batches, ordered_rows, shuffled_rows
from largemargin.head import MarginHead
from largemargin.models import (
    Model,
    PretrainedModel,
    Published,
    ResidualNeck,
    Standardize,
    build_trunk,
    paper_cnn,
    perceptron,
    residual_cnn,
    small_cnn,
    timm_config,
    timm_net,
)
from largemargin.optim import FusedAdamW, FusedSGD
from largemargin.training._augment import augment, embed_turned
from largemargin.training._inference import evaluating
from largemargin.training._job import Batch, Job
from largemargin.training._margins import build_margin, parse_rule
from largemargin.training._processes import rank, world_size
from largemargin.training._settings import RESIDUAL_CNNS, Settings
from largemargin.training._shards import HeadType, is_sharded, own_classes

_PAPER_DEPTHS = {"paper-mnist": 3, "paper-cifar10": 4}
_WARMUP_SHARE = 0.05
_TESTS_A_RUN = 10
_NEW_LAYER_LR_MULT = 10
_VALUES_MEASURED = 2**23
_FIRST_LOGIT = 5  # Of a feature that points at its class's mean.
# The shares of the steps, at the end, without warps and without turns.
_UNWARPED_SHARE, _UNTURNED_SHARE = 0.05, 0.25
_LARGE_HEAD = 2**24  # Weights.


def build_model(
    settings: Settings,
    inputs: ImageFormat | int,
    class_names: list[str],
    *,
    download: bool = False,
    head_type: HeadType = MarginHead,
) -> Model:
    """Return an untrained model for images of a format, or for this many features."""

    def make_head(size: int) -> MarginHead:
        return head_type(
            settings.embedding_size or size,
            len(class_names),
            build_margin(str(settings.margin), settings.margin_options),
            rivals=None if settings.rivals is None else parse_rule(settings.rivals),
            bias=settings.bias,
            learn_scale=settings.learn_scale,
            class_offset=torch.zeros(len(class_names)) if settings.logit_adjustment else None,
            sub_centers=settings.sub_centers,
            label_smoothing=settings.label_smoothing,
            sample_rate=settings.sample_rate,
        )

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.architecture:
            assert isinstance(inputs, ImageFormat)
            return _pretrained_model(settings, inputs, class_names, make_head, download)
        size = settings.embedding_size
        assert size is not None
        backbone, head = _build_backbone(settings, inputs, size, download), make_head(size)
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    image_format = None if isinstance(inputs, int) else inputs
    return Model(
        Standardize(inputs), backbone, head, class_names=class_names, image_format=image_format
    )


def _pretrained_model(
    settings: Settings,
    image_format: ImageFormat,
    class_names: list[str],
    make_head: Callable[[int], MarginHead],
    download: bool,
) -> PretrainedModel:
    architecture = settings.architecture
    assert architecture is not None
    published = Published.find(str(settings.backbone)) if download else None
    trunk = published.fetch(image_format) if published else build_trunk(architecture)
    model = PretrainedModel(
        trunk, architecture, make_head, class_names=class_names, image_format=image_format
    )
    if published:
        assert isinstance(model.preprocess, Standardize)
        mean, std = (255 * torch.tensor(published.config[name]) for name in ("mean", "std"))
        model.preprocess.set_statistics(mean.expand(3), std.expand(3))
    return model


def _build_backbone(
    settings: Settings, inputs: ImageFormat | int, size: int, download: bool
) -> nn.Module:
    name = str(settings.backbone)
    if isinstance(inputs, int):
        if name == "residual-mlp":
            return ResidualNeck(inputs, size)
        return perceptron(inputs, size, hidden=name == "mlp")
    if settings.uses_timm:
        return timm_net(name, inputs, size, pretrained=bool(settings.pretrained) and download)
    if name in RESIDUAL_CNNS:
        return residual_cnn(inputs, size, small=name == "residual-small")
    if name in _PAPER_DEPTHS:
        return paper_cnn(inputs, size, _PAPER_DEPTHS[name])
    return small_cnn(inputs, size)


def initialize_from(model: Model, settings: Settings, train: Samples) -> None:
    """Set those parts of an untrained model that come from the training samples.

    For a pretrained model, the samples hold its trunk's features.
    """
    set_class_offsets(model, settings, train)
    if isinstance(model, PretrainedModel):
        model.whiten.fit(torch.from_numpy(train.inputs), torch.from_numpy(train.labels))
        _start_at_class_means(model, train)
        return
    _standardize(model, settings, train)
    if isinstance(model.backbone, ResidualNeck):
        _start_at_class_means(model, train)


def set_class_offsets(model: Model, settings: Settings, train: Samples) -> None:
    if model.head.class_offset is not None:
        counts = np.bincount(train.labels, minlength=model.head.num_classes).clip(1)
        offsets = settings.logit_adjustment * np.log(counts / counts.sum())
        model.head.class_offset.copy_(torch.from_numpy(offsets))


def _start_at_class_means(model: Model, train: Samples) -> None:
    head, labels = model.head, torch.from_numpy(train.labels)
    features, sizes = torch.from_numpy(train.inputs), labels.bincount()[own_classes(model)]
    # The classes of other processes are added up in a last row.
    places = labels - own_classes(model).start
    places = places.where((places >= 0) & (places < len(sizes)), len(sizes))
    sums = features.new_zeros(len(sizes) + 1, features.shape[1]).index_add_(0, places, features)
    with evaluating(model):
        # The untrained neck is affine, so it maps a class's mean to the mean of its embeddings.
        means = model.embed((sums[:-1] / sizes[:, None]).to(head.weight.device))
        length = 1 if head.margin.normalize_weight else _FIRST_LOGIT / math.sqrt(head.in_features)
        point_at_means(head, means, torch.arange(len(means), device=means.device), length)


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
    steps, batch_size = settings.steps, settings.batch_size
    image_format = None if train.inputs.ndim == 2 else model.image_format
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

    return Job(
        model,
        _build_optimizer(model.to(device), settings),
        steps,
        batches,
        partial(_learning_rate, settings),
        objective=objective,
        test_batches=partial(test_batches, test, image_format, workers) if test else None,
        test_interval=max(math.ceil(steps / _TESTS_A_RUN), min(len(train) // batch_size, 1000)),
        seed=settings.seed,
        device=device,
        precision=str(settings.precision),
    )


def test_batches(
    test: Samples, image_format: ImageFormat | None, workers: int | None
) -> Iterator[Batch]:
    """Yield every sample once, mixed, as the picture of the features shows the first batches."""
    mixed = np.random.RandomState(0).permutation(len(test))
    rows = [mixed[batch] for batch in ordered_rows(len(test), image_format)]
    return load_batches(test, image_format, rows, workers)


class _Augmented(nn.Module):
    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__()
        self.model, self.kind, self.mirror = model, str(settings.augment), settings.mirror
        self.fine_tunes = settings.fine_tune

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.fine_tunes:  # Small batches would spoil the statistics of the frozen solution.
            self.model.backbone.eval()
        return self

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self.kind != "turn":
            return self.model(augment(inputs, self.kind, self.mirror), labels)
        embeddings = embed_turned(self.model.embed, augment(inputs, "warp", self.mirror))
        return self.model.head(embeddings, labels)


def _augmentation(settings: Settings, step: int) -> str:
    assert settings.steps is not None
    kind = str(settings.augment)
    if kind == "turn" and step >= (1 - _UNTURNED_SHARE) * settings.steps:
        kind = "warp"
    # Resampling blurs. The last steps fit batch normalisation to images as sharp as a user's.
    return "none" if kind == "warp" and step >= (1 - _UNWARPED_SHARE) * settings.steps else kind


def _learning_rate(settings: Settings, step: int) -> float:
    assert settings.lr is not None
    assert settings.steps is not None
    if settings.lr_drops:
        return settings.lr * 0.1 ** sum(step >= drop for drop in settings.lr_drops)
    warmup = (step + 1) / (_WARMUP_SHARE * settings.steps)
    return settings.lr * min(warmup, (1 + math.cos(math.pi * step / settings.steps)) / 2)


def _relative_rates(model: Model, settings: Settings) -> dict[Tensor, float]:
    """Return the multiples of the rate at which pretrained layers and new ones are trained."""
    if not settings.pretrained or settings.frozen:
        return {}
    rates: dict[Tensor, float] = dict.fromkeys(model.parameters(), _NEW_LAYER_LR_MULT)
    trunk = next(model.backbone.children())
    layers = list(trunk.parameters())
    if not settings.fine_tune:  # A run of format version 1, which had no frozen stage.
        return rates | dict.fromkeys(layers, 1)
    # Early layers know what all images share, so each quarter of the trunk moves half as fast as
    # the next. Parameters that lie outside any layer, such as positions, come first.
    return rates | {p: 0.5 ** (3 - 4 * i // len(layers)) for i, p in enumerate(layers)}


def _build_optimizer(model: Model, settings: Settings) -> torch.optim.Optimizer:
    rates = _relative_rates(model, settings)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        decays = parameter.ndim > 1 or settings.optimizer == "nesterov"
        decays = decays and name not in ("head.scale_logit", "head.margin_bias")
        key = (rates.get(parameter, 1), (settings.weight_decay or 0) * decays)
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
