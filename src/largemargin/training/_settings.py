"""The settings of a run, and how the ones left open are chosen from the data."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from largemargin.data import ImageFormat
from largemargin.training._margins import complete_rule

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
RESIDUAL_CNNS = ("residual-small", "residual")
_FEATURE_BACKBONES = ("residual-mlp", "mlp", "linear")
_OWN_BACKBONES = (*RESIDUAL_CNNS, "small", "paper-mnist", "paper-cifar10", *_FEATURE_BACKBONES)
_CHOICES = {
    "augment": ("none", "shift", "affine", "warp", "turn", "zoom"),
    "optimizer": ("nesterov", "sgd", "adamw"),
    "precision": ("float32", "bfloat16", "float16"),
}
_LOWEST = {
    **dict.fromkeys(("embedding_size", "epochs", "steps", "sub_centers"), 1),
    **dict.fromkeys(("seed", "split_seed", "weight_decay", "logit_adjustment"), 0),
    "batch_size": 2,  # Batch normalisation needs two rows.
}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result. None means: choose from the data.

    The fields are the options of ``largemargin train``; docs/training.md gives their defaults.

    Attributes:
        margin: ``softmax``, or the lower-case name of a margin such as ``lsoftmax``.
            That is the default, except on a pretrained backbone, where it is ``cosface``.
        margin_options: The margin's keyword arguments, with ``anneal`` written as text.
        rivals: A rule on the rivals: ``inter-top-k``, ``filter``, ``mv`` or ``curricular``, with
            any of its numbers after a colon.
        bias: As in `MarginHead`.
        learn_scale: As in `MarginHead`.
        logit_adjustment: Add this times the logarithm of each class's frequency to its logit in
            the loss, so that rare classes are predicted as readily as common ones.
        sub_centers: As in :class:`~largemargin.MarginHead`.
        label_smoothing: As in :class:`~largemargin.MarginHead`.
        sample_rate: As in :class:`~largemargin.MarginHead`.
        backbone: For images, ``residual-small``, ``residual``, ``small``, ``paper-mnist``,
            ``paper-cifar10``, or a timm model: its name, its repository on the Hugging Face Hub
            or its folder. For feature vectors, ``residual-mlp``, ``mlp`` or ``linear``.
        pretrained: Whether a timm model starts from its published weights, which stay frozen.
            By default photos do, and so does a ``backbone`` that names weights.
        image_size: ``(height, width)`` that images are brought to.
        embedding_size: The number of features that reach the head.
        epochs: Passes over the training samples. Give this or ``steps``.
        steps: Optimiser steps in all.
        batch_size: Samples a step, over all processes.
        optimizer: ``nesterov`` or ``sgd`` (both with momentum 0.9), or ``adamw``.
        lr: The peak learning rate.
        lr_drops: Steps after which the rate falls tenfold. Empty: warm up, then cosine decay.
        weight_decay: ``sgd`` and ``adamw`` spare biases and normalisation; ``nesterov`` does not.
        augment: ``none``, ``shift``, ``affine``, ``warp``, ``turn`` or, for a frozen backbone,
            ``zoom``. None of them teaches that a mirror image is of the same class.
        mirror: Whether to flip half of the images left to right.
        precision: ``float32``, or autocast to ``bfloat16`` or ``float16``.
        seed: Seeds the weights, the order of samples and the augmentation.
        test_fraction: As in :func:`load_splits`.
        split_seed: As in :func:`load_splits`.
        sharded: Whether ``torchrun``'s processes each hold a part of the head.
        fine_tune: Whether to go on from the frozen solution, and train the pretrained layers too.
        architecture: Filled in by `train`: how to rebuild a pretrained trunk without its source.
    """

    margin: str | None = None
    margin_options: dict[str, Any] = field(default_factory=dict)
    sub_centers: int = 1
    label_smoothing: float = 0.0
    sample_rate: float = 1.0
    backbone: str | None = None
    pretrained: bool | None = None
    image_size: tuple[int, int] | None = None
    embedding_size: int | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    lr: float | None = None
    lr_drops: tuple[int, ...] = ()
    weight_decay: float | None = None
    augment: str | None = None
    mirror: bool = False
    precision: str | None = None
    seed: int = 0
    test_fraction: float | None = None
    split_seed: int = 0
    sharded: bool = False
    rivals: str | None = None
    bias: bool = False
    learn_scale: bool = False
    logit_adjustment: float = 0.0
    fine_tune: bool = False
    architecture: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("image_size", "lr_drops"):  # JSON returns tuples as lists.
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if self.rivals is not None:
            object.__setattr__(self, "rivals", complete_rule(self.rivals))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        for name, lowest in _LOWEST.items():
            if (value := getattr(self, name)) is not None and not lowest <= value < 2**32:
                raise ValueError(f"{name} must be from {lowest} to 2^32 - 1, got {value}")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be positive, got {self.lr}")
        if self.image_size is not None and not all(4 <= side <= 4096 for side in self.image_size):
            raise ValueError(f"image_size must be from 4 to 4096 a side, got {self.image_size}")
        if self.fine_tune and self.pretrained is False:
            raise ValueError("fine_tune needs pretrained weights, so it cannot start from scratch")
        if (self.pretrained or self.fine_tune) and self.backbone in _OWN_BACKBONES:
            raise ValueError("pretrained needs a timm model as the backbone, such as resnet18")

    @property
    def uses_timm(self) -> bool:
        """Whether the backbone is one of timm's."""
        return self.backbone not in (None, *_OWN_BACKBONES)

    @property
    def frozen(self) -> bool:
        """Whether only what follows a pretrained trunk is trained."""
        return self.architecture is not None and not self.fine_tune

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which those of the named fields that are None have these values."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


def _paper(net: str, m: int, gamma: float, power: int, *drops: int, **extra: Any) -> dict[str, Any]:
    return {
        "backbone": net,
        "margin_options": {"m": m, "anneal": f"inverse:1000,{gamma},{power}"},
        "embedding_size": 512,
        "steps": 30_000,
        "batch_size": 128,
        "optimizer": "sgd",
        "lr": 0.1,
        "lr_drops": drops,
        "weight_decay": 5e-4,
        "augment": "none",
        "precision": "float32",
        **extra,
    }


# The recipes of the authors' repository, github.com/wy1iu/LargeMargin_Softmax_Loss.
PRESETS = {
    "paper-mnist": _paper("paper-mnist", 4, 2.5e-5, 35, 5000, 7500, 10_000),
    "paper-cifar10": _paper("paper-cifar10", 2, 2e-5, 45, 5000, 7500),
    "paper-cifar10+": _paper(
        "paper-cifar10", 2, 1e-5, 45, 8000, 12_000, augment="shift", mirror=True
    ),
}


def resolve_inputs(
    settings: Settings, natural: ImageFormat | None, device: torch.device
) -> Settings:
    """Choose the backbone and what concerns its input. ``natural`` is None for features."""
    settings = settings.with_defaults(pretrained=settings.uses_timm and _names_weights(settings))
    cnn = "residual-small" if device.type == "cpu" else "residual"
    if settings.pretrained:
        settings = settings.with_defaults(backbone=DEFAULT_BACKBONE)
    settings = settings.with_defaults(backbone=cnn if natural else "residual-mlp")
    if (settings.backbone in _FEATURE_BACKBONES) != (natural is None):
        held = "images" if natural else "feature vectors; use residual-mlp, mlp or linear"
        raise ValueError(f"the backbone {settings.backbone} does not suit data that holds {held}")
    if natural is None:
        if settings.image_size or settings.mirror or settings.augment not in (None, "none"):
            raise ValueError("image_size, augment and mirror do not apply to feature vectors")
        return settings.with_defaults(augment="none")
    frozen = settings.pretrained and not settings.fine_tune
    if settings.augment == "zoom" and not frozen:
        raise ValueError("the augmentation zoom applies only to a frozen, pretrained backbone")
    if settings.augment == "turn" and (settings.pretrained or (settings.embedding_size or 0) % 4):
        raise ValueError(
            "the augmentation turn needs a net from scratch, and an embedding size that 4 divides"
        )
    if settings.uses_timm:
        return settings if frozen else settings.with_defaults(augment="affine")
    longest = max(natural.height, natural.width)
    factor = min(max(longest, 16), 64) / longest
    height, width = (max(4, round(side * factor)) for side in (natural.height, natural.width))
    return settings.with_defaults(image_size=(height, width))


def _names_weights(settings: Settings) -> bool:
    """Whether the backbone has a tag, as ``resnet18.a1_in1k``, or is a repository or a folder."""
    name = str(settings.backbone)
    return not set(name).isdisjoint("./:") or Path(name, "config.json").is_file()


def resolve_embedding(settings: Settings, inputs: ImageFormat | int) -> Settings:
    """Choose the embedding's size, for images of a format or for this many features."""
    if settings.architecture:
        return settings  # The trunk's width, which shows once it is built.
    if settings.backbone == "residual-mlp" and isinstance(inputs, int) and 128 <= inputs <= 4096:
        size = inputs  # The neck can then start as the identity.
    elif settings.backbone in (*RESIDUAL_CNNS, "residual-mlp"):
        size = 256
    else:
        size = 512 if settings.uses_timm else 128
    return settings.with_defaults(embedding_size=size)


def resolve_schedule(settings: Settings, samples: int, goes_on: bool = False) -> Settings:
    """Choose the length, optimiser and rates for this many training samples.

    ``goes_on`` says that the model has been trained before, so that it needs a gentler rate.
    """
    if settings.epochs is not None and settings.steps is not None:
        raise ValueError("give epochs or steps, not both")
    tunes = bool(settings.pretrained) and not settings.frozen
    batch_size = settings.batch_size or (16 if tunes else 64 if samples < 10_000 else 128)
    batches = max(1, samples // batch_size)
    steps = settings.steps
    if steps is None and settings.epochs is not None:
        steps = settings.epochs * batches
    elif steps is None and settings.pretrained:
        steps = max(5 * batches, 50) if tunes else max(12 * batches, 300)
    elif steps is None:
        # Longer runs on little data fit its classes better, but embed unseen ones worse.
        epochs = 40 if settings.augment == "turn" else 25
        steps = max(12 * batches, min(epochs * batches, 3000), 500)
    settings = replace(settings, batch_size=batch_size, steps=steps).with_defaults(
        optimizer="adamw" if settings.uses_timm and not settings.frozen else "nesterov"
    )
    if settings.optimizer == "adamw":
        lr = 1e-5 if tunes else 2e-4 if goes_on else 1e-3
        return settings.with_defaults(lr=lr, weight_decay=0.05)
    # Decay acts through lr * weight_decay * steps, so a short run needs more of it.
    decay = round(min(max(8 / steps, 5e-4), 5e-3), 5)
    lr = 1e-4 if tunes else 0.02 if settings.frozen or goes_on else 0.1
    return settings.with_defaults(lr=lr, weight_decay=decay)
