"""What the look of the images decides, if the user has not: where to start, and how to distort."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from largemargin.data import ImageFormat, Samples
from largemargin.training._settings import RESIDUAL_CNNS, Settings, resolve_schedule

_SMALLEST_PHOTO = 24
_TINY = 64
_MANY = 10_000
_LARGEST_GLYPH = 128
_SMALLEST_INPUT = 112  # Below this, the default backbone has too few patches to work with.
_IMAGES_SEEN = 32
# Turns pay where a net would learn its drawings by heart, and has dimensions to spare.
_MOST_TURNED, _MOST_TURNED_A_CLASS, _FEWEST_TURNED_EPOCHS, _NARROWEST_TURNED = 20_000, 32, 18, 128


class Choice(NamedTuple):
    """How to start, why, and whether a trial on a fold should confirm it."""

    pretrained: bool
    reason: str
    doubtful: bool = False


def choose_start(settings: Settings, samples: Samples, natural: ImageFormat) -> Choice:
    """Decide from the images' size and number, and from the look of a few."""
    side = max(natural.height, natural.width)
    if settings.image_size and max(settings.image_size) < _SMALLEST_INPUT:
        return Choice(False, f"the image size is set below {_SMALLEST_INPUT}")
    if min(natural.height, natural.width) < _SMALLEST_PHOTO:
        return Choice(False, f"the images are under {_SMALLEST_PHOTO} pixels high or wide")
    if side <= _TINY and len(samples) >= _MANY:
        return Choice(False, "this is a large set of tiny images")
    drawn = _look_drawn(samples, natural)
    if drawn and side <= _LARGEST_GLYPH:
        return Choice(False, "the images look like digits or glyphs")
    return Choice(
        True, f"these look like {'drawings' if drawn else 'photos'}", drawn or side <= _TINY
    )


def choose_augmentation(settings: Settings, train: Samples, image_format: ImageFormat) -> str:
    """Return the augmentation for one of our own nets that starts from scratch."""
    size = settings.embedding_size or 0
    turning = resolve_schedule(replace(settings, augment="turn"), len(train))
    turns = (
        settings.backbone in RESIDUAL_CNNS
        and not settings.mirror
        and size >= _NARROWEST_TURNED
        and size % 4 == 0
        and len(train) <= min(_MOST_TURNED, _MOST_TURNED_A_CLASS * len(train.class_names))
        and (turning.steps or 0) * (turning.batch_size or 0) >= _FEWEST_TURNED_EPOCHS * len(train)
        and _look_drawn(train, image_format)
    )
    return "turn" if turns else "warp"


def _look_drawn(samples: Samples, image_format: ImageFormat) -> bool:
    side = max(image_format.height, image_format.width)
    factor = min(1, _LARGEST_GLYPH / side)
    height, width = (max(1, round(factor * length)) for length in image_format.shape[1:])
    shape = ImageFormat(3, height, width)
    few = samples.select(np.unique(np.linspace(0, len(samples) - 1, _IMAGES_SEEN, dtype=int)))
    return _are_drawn(few.read(range(len(few)), few.levelled(shape)), side <= _TINY)


def _are_drawn(images: Tensor, tiny: bool) -> bool:
    """Return whether most images are ink on a plain ground, with half tones only at its edges."""
    pixels = images.float()
    rim = torch.cat((pixels[:, :, [0, -1]].flatten(2), pixels[..., [0, -1]].flatten(2)), 2)
    ground = rim.median(2).values[..., None, None]
    ink = (pixels - ground).norm(dim=1, keepdim=True)
    ink /= ink.amax((2, 3), keepdim=True).clamp_min(1)
    spread = F.max_pool2d(ink, 3, 1, 1) + F.max_pool2d(-ink, 3, 1, 1)
    marked = (ink > 0.15).flatten(1)
    shaded = marked & ((ink < 0.7) & (spread < 0.25)).flatten(1)
    plain = (ink < 0.05).flatten(1).float().mean(1) > 0.3
    # In a tiny image, fine strokes blur into half tones.
    blurred = tiny & (pixels.std(1).flatten(1).amax(1) < 4)
    drawn = plain & (blurred | (shaded.sum(1) <= 0.03 * marked.sum(1)))
    return bool(torch.mean(drawn.float()) > 0.7)
