"""From data and open settings to the model that a run's first step finds."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from largemargin.data import ImageFormat, Samples, Splits, load_splits
from largemargin.models import Model, PretrainedModel, Published, timm_config
from largemargin.training._checkpoints import save_weights
from largemargin.training._choice import Choice, choose_augmentation, choose_start
from largemargin.training._doubts import judge
from largemargin.training._earlier import Earlier
from largemargin.training._frozen import frozen_job, frozen_stage, resolve_frozen, training_views
from largemargin.training._inference import predict
from largemargin.training._job import Job, Stepper
from largemargin.training._margins import complete_options
from largemargin.training._processes import average, fastest_precision
from largemargin.training._recipe import build_job, build_model, initialize_from, set_class_offsets
from largemargin.training._run_folder import WEIGHTS, RunFolder
from largemargin.training._saved import KIND, recorded
from largemargin.training._settings import (
    DEFAULT_BACKBONE,
    Settings,
    resolve_embedding,
    resolve_inputs,
    resolve_schedule,
)
from largemargin.training._shards import head_to_train

_ELONGATED = 1.6  # From this aspect ratio on, a square would cut off too much.
_PATCH_PAIR = 28
_BEYOND_DOUBT = 0.95
_FOLDS = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Resolved settings, the data, the model, and any pretrained trunk's `training_views`."""

    settings: Settings
    splits: Splits
    model: Model
    views: Samples | None = None

    @property
    def features(self) -> Tensor | None:
        """A pretrained trunk's features of the training samples as they are."""
        if self.views is None:
            return None
        return torch.from_numpy(self.views.inputs[: len(self.splits.train)])


def start_run(
    data: str | Path,
    test_data: str | Path | None,
    given: Settings,
    earlier: Earlier | None,
    device: torch.device,
    workers: int | None,
) -> Start:
    """Open the data, fill in every open setting from it, and make the model."""
    settings, choice = given, None

    def choose_format(samples: Samples) -> ImageFormat | None:
        nonlocal settings, choice
        natural = samples.natural_format()
        if natural and settings.backbone is None and settings.pretrained is None:
            choice = choose_start(settings, samples, natural)
            settings = replace(settings, pretrained=choice.pretrained)
            _announce(choice)
        settings, image_format = _resolve_inputs(settings, natural, earlier, device)
        resolve_schedule(settings, len(samples))  # Any mistake shows before the long pass.
        return image_format

    splits = load_splits(
        data,
        test_data=test_data,
        test_fraction=settings.test_fraction,
        split_seed=settings.split_seed,
        choose_format=choose_format,
        earlier=earlier.folder.data if earlier else None,
    )
    settings = _completed(settings, splits.train, splits.image_format, earlier is not None)
    start = first_model(settings, splits, earlier, device, workers)
    if choice and choice.doubtful and _scratch_wins(start, given, device):
        return start_run(data, test_data, replace(given, pretrained=False), None, device, workers)
    return start


def first_model(
    settings: Settings,
    splits: Splits,
    earlier: Earlier | None,
    device: torch.device,
    workers: int | None,
) -> Start:
    """Make the model that resolved settings begin with."""
    train = splits.train
    inputs = splits.image_format or train.inputs.shape[1]
    kind = head_to_train(settings.sharded)
    model = build_model(settings, inputs, train.class_names, download=not earlier, head_type=kind)
    if earlier:
        if isinstance(inputs, int) and inputs != (old := earlier.folder.settings["in_features"]):
            raise ValueError(
                f"{earlier.folder.path} takes {old} features, but the data has {inputs}"
            )
        earlier.lend_weights(model)
    if isinstance(model, PretrainedModel) or earlier:
        model.to(device)
    start = with_trunk_features(Start(settings, splits, model), workers)
    train = start.views or train
    if earlier:
        earlier.hand_over(model, train)
        set_class_offsets(model, settings, train)
    else:
        initialize_from(model, settings, train)
    if settings.fine_tune:
        assert isinstance(model, PretrainedModel)
        stage = frozen_stage(settings, splits.train)
        _run(frozen_job(model, stage, train, None, device, workers))
    return start


def with_trunk_features(start: Start, workers: int | None) -> Start:
    if not isinstance(start.model, PretrainedModel):
        return start
    settings, train = start.settings, start.splits.train
    settings = frozen_stage(settings, train) if settings.fine_tune else settings
    return replace(start, views=training_views(start.model, settings, train, workers))


def write_untrained_run(path: str | Path, backbone: str | None = None) -> None:
    """Write a run whose embeddings are a pretrained backbone's features, as they are."""
    settings = Settings("softmax", backbone=backbone or DEFAULT_BACKBONE, pretrained=True)
    square = ImageFormat(3, 1, 1)
    settings, image_format = _resolve_inputs(settings, square, None, torch.device("cpu"))
    assert image_format is not None
    model = build_model(settings, image_format, ["0", "1"], download=True)
    folder = RunFolder.create(path, kind=KIND, settings=recorded(settings), model=model)
    save_weights(folder.path / WEIGHTS, model)


def _announce(choice: Choice) -> None:
    if choice.pretrained:
        text = "Starting from a pretrained backbone, as %s. --from-scratch does without."
    else:
        text = "Training from scratch, as %s. --pretrained starts from a backbone for photos."
    _log.info(text, choice.reason)


def _resolve_inputs(
    settings: Settings, natural: ImageFormat | None, earlier: Earlier | None, device: torch.device
) -> tuple[Settings, ImageFormat | None]:
    settings = resolve_inputs(settings, natural, device)
    if natural is None:
        return settings.with_defaults(precision="float32"), None
    settings = settings.with_defaults(precision=fastest_precision(device))
    if earlier:
        return settings, earlier.folder.image_format
    if settings.pretrained:
        published = Published.find(str(settings.backbone))
        image_format = published.image_format(settings.image_size)
        if settings.backbone == DEFAULT_BACKBONE and not settings.image_size:
            image_format = _shaped_like(natural, image_format)
        size, architecture = image_format.shape[1:], published.architecture(image_format)
        return replace(settings, image_size=size, architecture=architecture), image_format
    if settings.uses_timm:
        published_size = tuple(timm_config(str(settings.backbone)).input_size[1:])
        settings = settings.with_defaults(image_size=published_size)
    assert settings.image_size is not None
    channels = 3 if settings.uses_timm else natural.channels
    return settings, ImageFormat(channels, *settings.image_size)


def _shaped_like(natural: ImageFormat, square: ImageFormat) -> ImageFormat:
    """Return a format of about the square's area, which is elongated if most images are."""
    aspect = min(max(natural.width / natural.height, 1 / 16), 16)
    if 1 / _ELONGATED < aspect < _ELONGATED:
        return square
    pairs = square.height / _PATCH_PAIR
    height, width = (_PATCH_PAIR * round(pairs * math.sqrt(aspect) ** sign) for sign in (-1, 1))
    return replace(square, height=height, width=width)


def _completed(
    settings: Settings, train: Samples, image_format: ImageFormat | None, goes_on: bool = False
) -> Settings:
    settings = resolve_frozen(settings, train) if settings.architecture else settings
    settings = settings.with_defaults(margin="lsoftmax")
    options = complete_options(
        str(settings.margin), settings.margin_options, len(train.class_names)
    )
    settings = replace(settings, margin_options=options)
    settings = resolve_embedding(settings, image_format or train.inputs.shape[1])
    if image_format and settings.augment is None:
        kind = "warp" if goes_on else choose_augmentation(settings, train, image_format)
        settings = replace(settings, augment=kind)
    return resolve_schedule(settings, len(train), goes_on)


def _scratch_wins(frozen: Start, given: Settings, device: torch.device) -> bool:
    """Return whether a net trained on the rest of the training part does better on a fifth."""
    train, labels = frozen.splits.train, torch.from_numpy(frozen.splits.train.labels)
    assert frozen.features is not None
    leads = judge(frozen.features, labels).leads
    held = ((labels.argsort(stable=True).argsort() % _FOLDS == 0) & leads.isfinite()).numpy()
    if held.sum() < 2 * _FOLDS or (pretrained := np.mean(leads.numpy()[held] < 0)) >= _BEYOND_DOUBT:
        return False
    _log.info("Trying a net from scratch too, on a fold of the training part.")
    plain = replace(given, pretrained=False)
    settings, image_format = _resolve_inputs(plain, train.natural_format(), None, device)
    assert image_format is not None
    image_format = train.levelled(image_format)
    assert image_format is not None
    rest = train.select(~held).checked(image_format)
    settings = _completed(settings, rest, image_format)
    model = build_model(
        settings, image_format, train.class_names, head_type=head_to_train(given.sharded)
    )
    initialize_from(model, settings, rest)
    _run(build_job(model, settings, rest, None, device, workers=0))
    right = predict(model, train.select(held)).classes[:, 0] == labels[held]
    scratch = average([[right.float().mean().item()]], device)[0][0]
    _log.info(
        "On that fold, the pretrained backbone gets %s right and the net from scratch %s, so %s.",
        *(f"{pretrained:.1%}", f"{scratch:.1%}"),
        "training starts from scratch" if scratch > pretrained else "the backbone stays",
    )
    return bool(scratch > pretrained)


def _run(job: Job) -> None:
    with torch.random.fork_rng(devices=[]):
        for _ in Stepper(job).steps(0, job.steps):
            pass
